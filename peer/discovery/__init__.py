"""Finding providers: their records, and the directory of them."""
