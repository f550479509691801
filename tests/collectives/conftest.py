from support.job_fixtures import (
    controller,
    job,
    plain_controller,
    plain_job,
    transport,
    wary_controller,
    wary_job,
)

__all__ = [
    "controller",
    "job",
    "plain_controller",
    "plain_job",
    "transport",
    "wary_controller",
    "wary_job",
]
