"""The environments that a host builds for its buyers, and keeps for their later jobs."""
