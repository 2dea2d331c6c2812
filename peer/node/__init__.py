"""Starting a node: where the real adapters are wired to the provider and the buyer."""
