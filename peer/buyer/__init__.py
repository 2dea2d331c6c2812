"""The buyer's side: auction, fund, rent, pay, fail over."""
