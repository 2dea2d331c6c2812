"""The commands of meshpeer."""
