"""A network namespace for one job, with a way in and a way out."""
