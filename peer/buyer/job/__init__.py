"""One job: what was asked for, its state, its store and its results."""
