"""The names in a sweep's folder of results."""

TABLE, LOGS, EARLIER = "results.csv", "logs/", "earlier"
