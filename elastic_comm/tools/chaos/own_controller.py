"""The controller of a run that was given none. It is a process apart, so that its growth shows."""

import asyncio
import logging

import uvloop

from elastic_comm.config import Config
from elastic_comm.controller.rpc.server import serve
from elastic_comm.tools.chaos.messages import tell


def main(heartbeat_timeout: float) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("elastic_comm").setLevel(logging.INFO)
    given = Config.load()
    config = Config(token=given.token, token_file=given.token_file)

    async def serve_until_killed() -> None:
        async with serve(
            listen="127.0.0.1:0", heartbeat_timeout=heartbeat_timeout, config=config
        ) as server:
            tell("listening", address=server.address)
            await asyncio.Event().wait()

    uvloop.run(serve_until_killed())
