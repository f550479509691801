"""Limits that workers, launchers and the controller all enforce."""

NAME_LENGTH_MAX = 128
MEMBERS_MAX = 1 << 20
SECONDS_MAX = 1e6
