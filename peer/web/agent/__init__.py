"""The routes of the buyer's agent."""
