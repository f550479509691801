"""`elastic-comm bench`: times collectives over a range of sizes, and checks their results."""
