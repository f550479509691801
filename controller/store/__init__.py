"""Where job records are kept, and how a leader is elected."""
