"""`elastic-comm topo`: descriptions of hosts, and forecasts for them."""
