"""Money: vouchers, receipts, channel accounts, their store and the chain."""
