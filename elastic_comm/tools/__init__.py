"""What the commands for operators and developers do."""
