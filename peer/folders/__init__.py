"""Rules about a job's folders: which files are outputs, and which make a complete save. No I/O."""
