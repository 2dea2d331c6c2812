"""The provider's channels, its credit to buyers, and its claims."""
