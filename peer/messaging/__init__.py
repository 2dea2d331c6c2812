"""Messages and byte streams between two peers."""
