"""Jobs in Docker containers: the runtime for strangers."""
