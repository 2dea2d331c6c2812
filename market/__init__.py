"""The rules of trade, such as matching, the auction and the meter. They do no I/O."""
