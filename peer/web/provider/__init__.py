"""The routes of a provider."""
