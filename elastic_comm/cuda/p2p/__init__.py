"""The backend for `send` and `recv` between the GPUs of one host."""
