"""Collectives on GPU arrays where not all ranks can share device memory, as across hosts."""
