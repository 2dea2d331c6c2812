"""What runs in a node."""
