"""`top` and the controller's series, with hundreds of members and with awkward names."""

import asyncio
import fcntl
import io
import json
import os
import pty
import re
import struct
import termios

import pytest
from crowd import Member, connections, start_job, train
from rich.cells import cell_len
from rich.console import Console
from support.commands import Command
from support.services import http_get
from support.watched import scrape, seen, values
from support.workers import until

from elastic_comm.controller.diagnosis import history
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.tools.monitor.display import frame

AWKWARD = '[bold]"x"\\n{{.}} :smile: 長い名前'


async def slow_job(connect, controller, name, hosts, factors):
    members = await start_job(connect, name, hosts)
    await train(members, factors)
    await asyncio.to_thread(
        until, lambda: len(seen(controller, name)["stragglers"]) == len(factors)
    )
    return members


@pytest.mark.parametrize("size", [4, 200])
async def test_top_fits_any_terminal_and_shows_the_worst(controller, size):
    name, slow = f"{AWKWARD} {size}", size - 2
    hosts = [f"{AWKWARD}-of-a-long-name-{rank:03}" for rank in range(size)]
    async with connections(controller.address) as connect:
        members = await slow_job(connect, controller, name, hosts, {slow: 1.5})
        summary = await asyncio.to_thread(seen, controller, name)
        flags = values(scrape(controller.metrics_address), "straggler", "host", training_job=name)
    assert len(members) == len(flags) and [host for host in flags if flags[host]] == [hosts[slow]]
    for width, height, copies in ((80, 23, 1), (200, 60, 1), (80, 23, 30), (20, 5, 1), (1, 1, 1)):
        lines = frame(Console(width=width, file=io.StringIO()), [summary] * copies, height)
        assert 0 < len(lines) <= height and max(cell_len(line.plain) for line in lines) <= width
        text = "\n".join(line.plain for line in lines)
        if width >= 80:
            assert name in text
            assert re.search(rf"^ *{slow} \[bold.*-{slow:03} +straggler .* 1\.\d\d$", text, re.M)


async def test_top_runs_in_a_terminal_and_gives_it_back(controller):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    before, shown = termios.tcgetattr(terminal), bytearray()
    asyncio.get_running_loop().add_reader(screen, lambda: shown.extend(os.read(screen, 1 << 16)))
    arguments = "top", "--controller", controller.address, "--job", "live", "--interval", 0.1
    async with connections(controller.address) as connect:
        members = await start_job(connect, "live", ["a", "b", "c"])
        with Command(*arguments, env={"TERM": "xterm"}, stdin=terminal, stdout=terminal) as top:
            await asyncio.to_thread(until, lambda: b"q quits" in shown)
            assert b"straggler" not in shown
            await train(members, {1: 2})
            await asyncio.to_thread(until, lambda: b"straggler: rank 1 on b" in shown)
            os.write(screen, b"q")
            assert await asyncio.to_thread(top.wait) == 0
    await asyncio.to_thread(until, lambda: b"\x1b[?1049l" in shown, "the normal screen")
    assert termios.tcgetattr(terminal) == before and not top.stderr
    asyncio.get_running_loop().remove_reader(screen)
    os.close(screen)
    os.close(terminal)


async def test_200_members_come_and_go_and_their_series_go_with_them(controller):
    def series():
        samples = scrape(controller.metrics_address)
        return [each for each in samples if each.labels.get("training_job") == "churn"]

    async with connections(controller.address) as connect:
        (stayer,) = await start_job(connect, "churn", ["home"])
        baseline = len(series())
        for wave in range(10):
            guests = [Member(connect(), "churn", f"g{wave}-{n}", f"h{wave}-{n}") for n in range(20)]
            for guest in guests:
                await guest.arrive(intent=pb.Report.GROW)
            await asyncio.to_thread(until, lambda: len(controller.status("churn").members) == 21)
            await stayer.say(intent=pb.Report.GROW)
            await asyncio.gather(*(each.adopt() for each in (stayer, *guests)))
            await train([stayer, *guests], {5: 2}, intervals=4)
            assert len(values(series(), "straggler", "host")) == 21
            reason = pb.Departure.ABORTED if wave % 2 else pb.Departure.LEFT
            await asyncio.gather(*(guest.depart(reason) for guest in guests))
            await stayer.say(intent=pb.Report.SHRINK)
            await stayer.adopt()
        after = series()
    failures = [each for each in after if "cause" in each.labels]
    assert len(after) - len(failures) == baseline - 1
    assert len(failures) <= history.LOSSES_MAX + history.FAILING_HOSTS_MAX + 2
    assert sum(values(after, "failures_total", "host", cause="aborted").values()) == 100
    assert set(values(after, "straggler_score", "host")) == {"home"}
    targets = json.loads(http_get(f"http://{controller.metrics_address}/targets"))
    assert sum(each["labels"]["__meta_elastic_comm_job"] == "churn" for each in targets) == 1
