"""What a host is made of: GPUs, NVLink, PCIe, NUMA nodes and NICs."""
