"""What an operator sees of its hosts, and may change."""
