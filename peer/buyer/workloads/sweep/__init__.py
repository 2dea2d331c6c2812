"""A sweep: many trials of one command."""
