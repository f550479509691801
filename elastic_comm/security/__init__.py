"""Who may talk to a controller, and how both ends prove it. docs/security.md has the model."""
