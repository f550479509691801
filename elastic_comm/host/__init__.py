"""The host data path: links between members, and the groups that run plans over them."""
