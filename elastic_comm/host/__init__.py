"""The host backend, and the links between members: shared memory, TCP and RDMA."""
