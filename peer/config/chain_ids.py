"""Which chains hold only play money. It is apart from the settings, which the rules may not import."""

DEVELOPMENT_CHAINS = (31337, 1337)
