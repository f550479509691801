"""`Elastic`: data-parallel training."""
