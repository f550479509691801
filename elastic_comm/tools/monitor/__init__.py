"""`elastic-comm status`, `top` and `dump`."""
