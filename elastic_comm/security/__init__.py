"""Who may talk to a controller, and how both ends prove it: see docs/operations/security.md."""
