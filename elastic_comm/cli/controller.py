"""`elastic-comm controller`."""

from pathlib import Path
from typing import Annotated

import typer

from elastic_comm.config import DEFAULT_CONTROLLER, Config


def controller(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to listen; port 0 picks a free one.")
    ] = DEFAULT_CONTROLLER,
    etcd: Annotated[
        str | None, typer.Option(metavar="URL,URL", help="Keep membership in this etcd cluster.")
    ] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep membership in SQLite here, instead of in memory."),
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(metavar="P", min=0, max=65535, help="Serve /metrics and /targets here."),
    ] = None,
    heartbeat_timeout: Annotated[
        float | None,
        typer.Option(metavar="S", help="The shortest time in which a frozen worker is removed."),
    ] = None,
) -> None:
    """Run a controller, which decides the membership of many jobs."""
    import asyncio
    import logging
    import signal

    import uvloop

    from elastic_comm.controller.server import serve

    config = Config.load(heartbeat_timeout=heartbeat_timeout)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("elastic_comm").setLevel(logging.INFO)

    async def serve_until_stopped() -> None:
        stopped = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with serve(
            listen=listen,
            etcd=() if etcd is None else etcd.split(","),
            data_dir=data_dir,
            metrics_port=metrics_port,
            heartbeat_timeout=config.heartbeat_timeout,
        ) as server:
            print(f"listening on {server.address}", flush=True)
            if server.metrics_address:
                print(f"metrics on {server.metrics_address}", flush=True)
            await stopped.wait()

    uvloop.run(serve_until_stopped())
