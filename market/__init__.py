"""Pure rules of trade: matching, the auction and the meter."""
