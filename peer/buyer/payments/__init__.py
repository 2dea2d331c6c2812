"""The buyer's wallet, channels and spending limits."""
