"""RDMA ports, the rails between them, and GPUDirect."""
