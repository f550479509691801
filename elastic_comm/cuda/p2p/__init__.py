"""The backend for `send` and `recv` between GPUs."""
