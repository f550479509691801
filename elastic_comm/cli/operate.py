"""`elastic-comm status`, `evict` and `abort`: what an operator asks of a controller."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from elastic_comm.config import DEFAULT_CONTROLLER, Config
from elastic_comm.errors import ConfigError

if TYPE_CHECKING:
    from rich.table import Table

    from elastic_comm.proto import control_pb2 as pb

DEPARTURES_SHOWN_MAX = 5

ControllerOption = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT", help=f"Default: ELASTIC_COMM_CONTROLLER, else {DEFAULT_CONTROLLER}."
    ),
]
JobOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Default: ELASTIC_COMM_JOB, else 'default'.")
]


def status(
    controller: ControllerOption = None,
    job: Annotated[str | None, typer.Option(metavar="NAME", help="Show only this job.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show jobs and their members."""
    import json

    from rich.console import Console

    from elastic_comm.proto import control_pb2 as pb

    config = Config.load(controller=controller, job=job)
    reply = _ask(config, "Status", pb.StatusRequest(job=job))
    jobs = [_summary(each) for each in reply.jobs]
    if as_json:
        print(json.dumps({"jobs": jobs}, indent=2))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # A pipe has no edge at which to fold names.
    if not jobs:
        console.print("no jobs")
    for summary in jobs:
        console.print(_headline(summary), style="bold")
        if summary["members"]:
            console.print(_table(summary["members"]))
        if summary["fault"]:
            console.print(f"  revoked: {summary['fault']}")
        for departure in summary["departures"][-DEPARTURES_SHOWN_MAX:]:
            console.print(f"  generation {departure['generation']}: {departure['detail']}")


def evict(
    member: Annotated[str, typer.Argument(help="A member id, or a current rank.")],
    controller: ControllerOption = None,
    job: JobOption = None,
) -> None:
    """Remove a worker from a job for good. The others go on."""
    from elastic_comm.proto import control_pb2 as pb

    config = Config.load(controller=controller, job=job)
    present = _ask(config, "Status", pb.StatusRequest(job=config.job)).jobs[0].members
    by_rank = {str(each.rank): each.member.id for each in present if each.HasField("rank")}
    if all(each.member.id != member for each in present):
        member = by_rank.get(member, member)
    _ask(config, "Evict", pb.EvictRequest(job=config.job, member=member))
    print(f"evicted {member} from job {config.job}")


def abort(
    controller: ControllerOption = None,
    job: JobOption = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown to the workers.")] = "",
) -> None:
    """End a job. Its workers raise JobEnded."""
    from elastic_comm.proto import control_pb2 as pb

    config = Config.load(controller=controller, job=job)
    detail = "aborted by an operator" + (f": {reason}" if reason else "")
    detail = detail.encode(errors="replace").decode()  # Arguments need not be UTF-8.
    _ask(config, "Abort", pb.AbortRequest(job=config.job, detail=detail))
    print(f"aborted job {config.job}")


def _ask(config: Config, method: str, request: object) -> Any:
    """Calls the leader."""
    import asyncio

    import grpc

    from elastic_comm.membership.finder import ask

    try:
        return asyncio.run(ask(config, method, request))
    except grpc.aio.AioRpcError as error:
        passing = error.code() in (grpc.StatusCode.ABORTED, grpc.StatusCode.RESOURCE_EXHAUSTED)
        raise (ConnectionError if passing else ConfigError)(error.details()) from None


def _summary(job: "pb.JobStatus") -> dict[str, Any]:
    """The form that --json prints."""
    from elastic_comm.proto import control_pb2 as pb

    record = job.record
    gathering = record.outcome == pb.RUNNING and record.generation == 0
    return {
        "job": record.job,
        "run_id": record.run_id,
        "state": "gathering" if gathering else pb.Outcome.Name(record.outcome).lower(),
        "detail": record.outcome_detail,
        "generation": record.generation,
        "size": sum(each.HasField("rank") for each in job.members),
        "initial_size": record.spec.size,
        "min_size": record.spec.min_size,
        "max_size": record.spec.max_size or None,
        "steps": max(
            (at.loop, at.steps)
            for at in [record.decided.position, *(each.position for each in job.members)]
        )[1],
        "fault": job.fault.detail if job.HasField("fault") else None,
        "members": [
            {
                "id": each.member.id,
                "rank": each.rank if each.HasField("rank") else None,
                "state": pb.MemberStatus.State.Name(each.state).lower(),
                "host": each.member.host,
                "pid": each.member.pid,
                "local_rank": each.member.local_rank,
                "holder": each.holder,
                "loop": each.position.loop,
                "steps": each.position.steps,
            }
            for each in job.members
        ],
        "departures": [
            {
                "id": each.member.id,
                "host": each.member.host,
                "generation": each.generation,
                "reason": pb.Departure.Reason.Name(each.reason).lower(),
                "detail": each.detail,
            }
            for each in record.departures
        ],
    }


def _headline(job: dict[str, Any]) -> str:
    if job["state"] == "gathering":
        progress = f"{len(job['members'])} of {job['initial_size']} workers"
    elif job["state"] == "running":
        progress = f"generation {job['generation']}, size {job['size']}, {job['steps']} steps"
    else:
        progress = job["detail"] or f"{job['steps']} steps"
    return f"job {job['job']}: {job['state']}, {progress} (run {job['run_id']})"


def _table(members: list[dict[str, Any]]) -> "Table":
    from rich.table import Table

    columns = ("rank", "state", "host", "pid", "steps", "holder", "id")
    table = Table(*columns, box=None, padding=(0, 0, 0, 2))
    for member in members:
        shown = member | {"holder": "yes" if member["holder"] else "no"}
        table.add_row(*("-" if shown[name] is None else str(shown[name]) for name in columns))
    return table
