"""What the loops of `Elastic` and `Replicas` share."""
