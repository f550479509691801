"""`elastic-comm doctor`."""

from typing import Annotated

import typer

from elastic_comm.cli.demo import DeviceKind
from elastic_comm.config import Config
from elastic_comm.errors import ConfigError

WAIT_SECONDS = 60.0


def doctor(
    controller: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: ELASTIC_COMM_CONTROLLER.")
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Be one of N ranks, without `elastic-comm run`."),
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="NAME", help="The job of those ranks. Default: doctor.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="How long to wait for the other ranks.")
    ] = WAIT_SECONDS,
    device: Annotated[
        DeviceKind, typer.Option(help="With cuda, each rank takes the NICs nearest to its GPU.")
    ] = DeviceKind.cpu,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> int:
    """Find what usually goes wrong on this host or, under `run`, between ranks."""
    from elastic_comm.tools.doctor import findings
    from elastic_comm.tools.doctor.host import HostCheck

    # A shell beside a worker has that worker's job in its environment, and must stay out of it.
    launched = Config.load().launch_id is not None
    if job and not (launched or size):
        raise ConfigError("--job needs --size, or `elastic-comm run`")
    job = job or (None if launched else "doctor")
    config = Config.load(controller=controller, job=job, size=size, timeout=timeout)
    found: list[findings.Finding] | None
    if launched or size:
        from elastic_comm.tools.doctor.job import check_job

        found = check_job(config, device.value)
    else:
        found = HostCheck(config).findings()
    if found is None:
        return 0
    print(findings.as_json(found) if as_json else findings.as_text(found))
    return int(any(finding.level is findings.Level.PROBLEM for finding in found))
