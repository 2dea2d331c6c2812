"""GPU backends and the catalogue of models."""
