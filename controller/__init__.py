"""The controller, which decides who belongs to each job."""
