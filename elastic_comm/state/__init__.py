"""A loop's state: its entries, its checksums and its random numbers."""
