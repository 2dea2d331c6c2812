"""A lease's folders: inputs, checkpoints and outputs."""
