"""The network on libp2p. No other package imports it."""
