"""Jobs to try; the demo runs one."""
