"""What a sweep's lease, and a node of a multi-host job, need beyond a plain job."""
