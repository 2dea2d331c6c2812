"""Building a job's environment, and running the job in it. All runtimes share this."""
