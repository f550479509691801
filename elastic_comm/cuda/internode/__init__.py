"""The backend for groups that span several P2P domains, such as several hosts."""
