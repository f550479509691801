"""Sets up the engine's relays, which carry messages and windows between hosts.

Only `gpu.py` needs CUDA. See engine/relay/relay.h.
"""
