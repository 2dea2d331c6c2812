"""The chains that hold only play money. This module exists for code that may not import the settings."""

DEVELOPMENT_CHAINS = (31337, 1337)
