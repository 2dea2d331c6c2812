"""What peers say to each other. No I/O."""
