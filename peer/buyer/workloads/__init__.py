"""The kinds of job that are more than one lease at a time."""
