"""A service: replicas behind one local URL."""
