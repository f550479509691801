"""`elastic-comm run`."""

import dataclasses
import os
import signal
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from elastic_comm.config import Config
from elastic_comm.config.limits import SECONDS_MAX
from elastic_comm.errors import ConfigError, JobEnded

if TYPE_CHECKING:
    from elastic_comm.launcher.notices import Notices
    from elastic_comm.launcher.readiness import ReadyFile
    from elastic_comm.launcher.supervisor import Launcher

FINAL_OUTPUT_SECONDS = 5.0
# `timeout` signals its child and then its whole group, and wrappers pass on the terminal's Ctrl-C.
SAME_SIGNAL_SECONDS = 1.0


class RunCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # click's NoSuchOption, which typer keeps in changing places.
            from elastic_comm.launcher.torchrun_options import explain_flag

            if sentence := explain_flag(getattr(error, "option_name", "")):
                raise ConfigError(sentence) from None
            raise


def _count(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="N", min=1, help=text)
    return option


def _as_in_torchrun(name: str, metavar: str, text: str, **limits: Any) -> typer.models.OptionInfo:
    names = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
    option: typer.models.OptionInfo = typer.Option(
        *names,
        envvar=f"PET_{name.replace('-', '_').upper()}",
        metavar=metavar,
        help=text,
        rich_help_panel="As in torchrun",
        **limits,
    )
    return option


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The Python file to run.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARGS", help="All of these go to the script.")
    ] = None,
    nproc_per_node: Annotated[
        str,
        typer.Option(
            "-n",
            "--nproc-per-node",
            "--nproc_per_node",
            metavar="N",
            envvar="PET_NPROC_PER_NODE",
            help="Workers to start on this host: a number, gpu, cpu or auto.",
        ),
    ] = "1",
    module: Annotated[
        bool,
        typer.Option(
            "-m", "--module", envvar="PET_MODULE", help="SCRIPT names a module, as for python -m."
        ),
    ] = False,
    size: Annotated[
        int | None, _count("Workers that the whole job starts with. Default: -n.")
    ] = None,
    min_size: Annotated[int | None, _count("Below this many workers, the job waits.")] = None,
    max_size: Annotated[int | None, _count("Workers beyond this many wait as spares.")] = None,
    max_restarts: Annotated[
        int,
        typer.Option(
            "--max-restarts",
            "--max_restarts",
            envvar="PET_MAX_RESTARTS",
            metavar="K",
            min=0,
            help="Replacements in a row for each worker.",
        ),
    ] = 3,
    controller: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Default: ELASTIC_COMM_CONTROLLER, else an embedded one."
        ),
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: ELASTIC_COMM_JOB, else 'default'.")
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(metavar="P", min=0, max=65535, help="The embedded controller's metrics."),
    ] = None,
    grace_period: Annotated[
        float, typer.Option(metavar="S", help="Seconds from SIGTERM to SIGKILL.")
    ] = 30.0,
    once: Annotated[
        bool, typer.Option("--once", help="Start nothing if this job has already finished.")
    ] = False,
    notice_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Leave as on SIGTERM once this exists.")
    ] = None,
    notice_command: Annotated[
        str | None, typer.Option(metavar="CMD", help="The same once this shell command succeeds.")
    ] = None,
    ready_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Create this once all workers have joined.")
    ] = None,
    standby: Annotated[
        bool, typer.Option(help="Keep a process for each worker that has made its imports.")
    ] = True,
    log_format: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="text, or json with the time and the rank.")
    ] = None,
    log_dir: Annotated[
        str | None, _as_in_torchrun("log-dir", "DIR", "Also write a file for each worker here.")
    ] = None,
    nnodes: Annotated[
        str, _as_in_torchrun("nnodes", "N", "Hosts in a fixed process group; or N:N.")
    ] = "1",
    node_rank: Annotated[
        int | None, _as_in_torchrun("node-rank", "R", "This host's number among them.", min=0)
    ] = None,
    master_addr: Annotated[
        str | None, _as_in_torchrun("master-addr", "HOST", "The host with number 0.")
    ] = None,
    master_port: Annotated[
        int | None, _as_in_torchrun("master-port", "P", "Its store's port.", min=1, max=65535)
    ] = None,
    standalone: Annotated[
        bool, typer.Option("--standalone", envvar="PET_STANDALONE", hidden=True)
    ] = False,
) -> None:
    """Run a training script in several workers, and replace those that die."""
    # A container's first process ignores a signal that it does not handle. Nothing runs yet.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    import logging

    import uvloop

    from elastic_comm.launcher import torchrun_options
    from elastic_comm.launcher.logs import Logs
    from elastic_comm.launcher.notices import Notices
    from elastic_comm.launcher.output import Terminal
    from elastic_comm.launcher.readiness import ReadyFile
    from elastic_comm.launcher.script import main_file, python_command
    from elastic_comm.launcher.supervisor import Launcher
    from elastic_comm.security.scripts import script_id

    config = Config.load(
        controller=controller,
        job=job,
        size=size,
        min_size=min_size,
        max_size=max_size,
        log_format=log_format,
        log_dir=log_dir,
    )
    if not 0 <= grace_period <= SECONDS_MAX:
        raise ConfigError(f"--grace-period must be from 0 to {SECONDS_MAX:.0f} seconds")
    notices, ready = Notices(notice_file, notice_command), ReadyFile(ready_file)
    workers = torchrun_options.count_workers(nproc_per_node)
    nodes = torchrun_options.choose_nodes(
        nnodes, node_rank, master_addr, master_port, workers, config
    )
    if standalone and nodes.count > 1:
        raise ConfigError(f"--standalone is for one host, but --nnodes (or PET_NNODES) is {nnodes}")
    if not (config.controller or config.size or standalone or nodes.count > 1):
        _refuse_separate_jobs(workers)
    # Once for all workers, so that a replacement still gets in after the file has been edited.
    found = script_id(main_file(script, module), arguments or [])
    config = dataclasses.replace(config, script_id=config.script_id or found)
    terminal = Terminal()
    logs = Logs(config, terminal, workers)
    logging.basicConfig(handlers=[terminal])
    logging.getLogger("elastic_comm").setLevel(logging.INFO)
    for sentence in torchrun_options.explain_ignored_variables():
        logging.getLogger(__name__).warning("%s", sentence)

    launcher = Launcher(
        python_command(script, arguments or [], module),
        config,
        workers=workers,
        on_output=logs.show,
        max_restarts=max_restarts,
        grace=grace_period,
        metrics_port=metrics_port,
        nodes=nodes,
        once=once,
        standby=standby,
    )
    try:
        status = uvloop.run(_supervise(launcher, once, notices, ready))
    finally:
        terminal.drain(FINAL_OUTPUT_SECONDS)
    raise typer.Exit(status)


def _refuse_separate_jobs(workers: int) -> None:
    from elastic_comm.membership.foreign_launchers import started_together

    if found := started_together():
        count, clause = found
        raise ConfigError(
            f"{clause}, and each launcher would train a job of its own. For one job, run "
            f"`elastic-comm controller`, and pass --controller HOST:PORT --size {count * workers}; "
            "or for a fixed process group --nnodes, --node-rank and --master-addr. If the jobs are "
            "meant to be separate, pass --standalone"
        )


async def _supervise(
    launcher: "Launcher", once: bool, notices: "Notices", ready: "ReadyFile"
) -> int:
    import asyncio
    import logging

    from elastic_comm.launcher.client import await_controller, refuse_another_scripts_job
    from elastic_comm.launcher.waits import in_background

    log = logging.getLogger(__name__)
    received: list[signal.Signals] = []
    first_at = 0.0

    def on_signal(number: signal.Signals) -> None:
        nonlocal first_at
        received.append(number)
        if len(received) == 1:
            log.info("%s: workers leave after this step; a second signal kills them", number.name)
            first_at = time.monotonic()
            launcher.stop(f"stopped by {number.name}")
        elif time.monotonic() - first_at >= SAME_SIGNAL_SECONDS:
            launcher.kill()

    noticed: list[signal.Signals] = []  # Apart, since the SIGTERM that follows must not kill.

    def on_notice(source: str) -> None:
        noticed.append(signal.SIGTERM)
        log.info("%s tells of a preemption: workers leave after this step", source)
        launcher.stop(f"stopped by {source}")

    if source := await notices.at_start():
        log.error("%s tells of a preemption, so no worker starts", source)
        return 128 + signal.SIGTERM
    if not launcher.embedded:
        await await_controller(launcher.config)
        await refuse_another_scripts_job(launcher.config)
    async with launcher, in_background(notices.watch(on_notice), ready.keep(launcher)):
        if once and launcher.had_finished:
            log.info("job %s has already finished, so no worker starts", launcher.config.job)
            return 0
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        log.info("job %s, controller at %s", launcher.config.job, launcher.config.controller)
        if launcher.metrics_address:
            log.info("metrics on %s", launcher.metrics_address)
        try:
            await launcher.run()
        except JobEnded as failure:
            log.error("%s", failure)
            return next((128 + number for number in received + noticed), 1)
    if launcher.failure_count:
        log.info("finished; workers lost on the way: %d", launcher.failure_count)
    return 0
