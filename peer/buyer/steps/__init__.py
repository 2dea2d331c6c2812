"""The steps of one lease, from the auction to the last checkpoint."""
