"""The steps of one lease, from the advertisement to the running job's session."""
