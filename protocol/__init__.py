"""The messages that peers exchange, with their signatures and limits. This package does no I/O."""
