"""Stand-ins for the world: the simulator, the devnet and its embedded chain."""
