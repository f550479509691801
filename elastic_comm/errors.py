"""The errors that users catch."""


class CommError(Exception):
    """A failure that recovery cures. A step swallows it and runs again."""


class PeerLost(CommError):
    """A member died, fell silent or left, or the link to it broke."""


class Timeout(CommError, TimeoutError):
    """A deadline passed."""


class Revoked(CommError):
    """A member failed this generation's work on purpose."""


class Evicted(CommError):
    """The job went on without this worker."""


class MismatchError(Exception):
    """Ranks made different calls. Doing it again would not help, so a step lets it through."""


class JobEnded(Exception):
    """The job was aborted, or all of its state was lost."""


class Released(SystemExit):
    """This worker left, or the job finished without it. Uncaught, it exits with status 0."""

    def __init__(self, reason: str = "released") -> None:
        super().__init__(0)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


class ConfigError(ValueError):
    """A setting is unknown, malformed, or at odds with another or with the job."""
