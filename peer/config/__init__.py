"""A node's settings and keys, and the files that hold them."""
