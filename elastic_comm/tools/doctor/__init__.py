"""`elastic-comm doctor`: checks of a host and of a job, and what to do about each finding."""
