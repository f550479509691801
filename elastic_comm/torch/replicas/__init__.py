"""`Replicas`: FSDP2 and tensor parallelism within replicas, elastic across them."""
