"""What a worker measures of itself, for Prometheus and for the controller."""
