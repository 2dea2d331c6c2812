"""Jobs as plain processes."""
