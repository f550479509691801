"""A replacement that starts from a standby behaves as one that starts cold."""

import asyncio
import json
import os
import signal
import sys
import textwrap

import pytest
from support.commands import Command, is_running, wait_until
from support.workers import WAIT_SECONDS

from elastic_comm.config import Config
from elastic_comm.launcher import standby
from elastic_comm.launcher.supervisor import Launcher

# Each library notes the process that imports it, and what it saw.
LIBRARY = """
import os, sys, time
IMPORTED_AT, MODE = time.monotonic(), os.environ.get("MODE")
print("importing", __name__)
def function(): return "original"
"""
REPORT = """
import json, os, sys, time
def report(**seen):
    names = [name for name in sys.modules if name.startswith("lib")]
    early = [name for name in names if sys.modules[name].IMPORTED_AT < STARTED]
    print("SEEN", json.dumps({"pid": os.getpid(), "early": sorted(early), **seen}))
    time.sleep(600)
import colorsys  # An import is logged once the next begins.
"""


class Place:
    def __init__(self, folder, script, **libraries):
        self.packages, self.script = folder / "site-packages", folder / "train.py"
        self.packages.mkdir(parents=True)
        for name, source in libraries.items():
            (self.packages / f"{name}.py").write_text(LIBRARY + textwrap.dedent(source))
        body, _, last = textwrap.dedent(script).strip().rpartition("\n")
        self.script.write_text(f"import time; STARTED = time.monotonic()\n{body}\n{REPORT}\n{last}")
        environment = {"PYTHONPATH": str(self.packages)}
        self.run = Command("run", self.script, "an argument", env=environment, cwd=folder)

    def standby(self, count=1):
        return int(self.run.expect(r"has a standby \(pid (\d+)\)", count)[-1])

    def seen(self, count):
        return json.loads(self.run.expect(r"SEEN (.*)", count)[-1])

    def replace(self, count=1):
        """What the worker saw, and what its replacement does."""
        before, standby = self.seen(count), self.standby(count)
        os.kill(before.pop("pid"), signal.SIGKILL)
        after = self.seen(count + 1)
        assert after.pop("pid") == standby
        return before, after


SCRIPTS = {
    "plain": (
        """
        import os, sys
        os.environ["MODE"] = "rank " + os.environ["LOCAL_RANK"]
        import liba
        del os.environ["MODE"]
        import importlib.util, own
        importlib.util.find_spec("libunused")
        import libb
        environment = {k: v for k, v in os.environ.items() if "ELASTIC_COMM" not in k}
        report(modes=[liba.MODE, libb.MODE], env=environment, path=sys.path, argv=sys.argv)
        """,
        {"liba": "os.environ['SET_BY_LIBRARY'] = '1'", "libb": "", "libunused": ""},
    ),
    "patched": (
        """
        import liba, libb
        liba.function = lambda: "patched"
        import libc
        report(result=libc.function())
        """,
        {"liba": "", "libb": "", "libc": "from liba import function"},
    ),
    "flag": (
        """
        import liba
        liba.FAST = False
        import libb
        report(result=libb.RESULT)
        """,
        {
            "liba": "FAST = True",
            "libb": "import liba\nRESULT = liba.FAST\nif RESULT: import libfast",
            "libfast": "",
        },
    ),
    "seeded": (
        """
        import random, liba
        random.seed(1)
        import libb
        report(result=random.random())
        """,
        dict.fromkeys(["liba", "libb"], "import random; random.random()"),
    ),
    "clock": (
        """
        import os
        os.environ["MODE"] = mode = str(time.time())
        import liba
        report(result=liba.MODE == mode)
        """,
        {"liba": ""},
    ),
    "edited": (
        """
        import os
        os.environ["MODE"] = "old"
        import liba
        report(result=liba.MODE)
        """,
        {"liba": ""},
    ),
    "lost": ("import liba\nreport()", {"liba": ""}),
}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """They start together, since each waits some seconds for its standby."""
    root, started = tmp_path_factory.mktemp("standby"), {}
    (root / "plain").mkdir()
    (root / "plain/own.py").write_text("open('own.log', 'a').write('imported\\n')")
    for name, (script, libraries) in SCRIPTS.items():
        started[name] = Place(root / name, script, **libraries)
    yield started
    for place in started.values():
        place.run.__exit__()


def test_a_standby_has_made_the_imports_and_has_run_none_of_the_users_code(places):
    place = places["plain"]
    place.standby()
    assert place.script.with_name("own.log").read_text() == "imported\n"
    cold, warm = place.replace()
    assert (cold.pop("early"), warm.pop("early")) == ([], ["liba", "libb"])
    assert warm == cold
    assert warm["modes"] == ["rank 0", None]
    assert warm["env"]["PYTHONPATH"] == str(place.packages)
    assert place.script.with_name("own.log").read_text() == "imported\n" * 2
    assert place.run.find(r"importing (\w+)") == ["liba", "libb"]


REASONS = {
    "patched": ["the script has patched libc"],
    "flag": ["libb imports libfast only without the script"],
    "seeded": ["libb draws from random"],
}


@pytest.mark.parametrize(
    ("name", "early"),
    [("patched", ["liba", "libb"]), ("flag", ["liba"]), ("seeded", ["liba"]), ("clock", [])],
)
def test_an_import_that_depends_on_the_script_is_left_to_it(places, name, early):
    places[name].standby()
    if name in REASONS:
        assert places[name].run.expect("stops importing where (.*)") == REASONS[name]
    cold, warm = places[name].replace()
    assert warm["result"] == cold["result"]
    assert warm["early"] == early


def test_a_script_that_was_edited_starts_cold(places):
    place = places["edited"]
    place.standby()
    place.script.write_text(place.script.read_text().replace('os.environ["MODE"] = "old"', ""))
    cold, warm = place.replace()
    assert (cold["result"], warm["result"], warm["early"]) == ("old", None, [])
    assert place.run.expect("starts cold, since (.*) has changed") == [str(place.script)]


def test_a_standby_that_dies_costs_no_restart(places):
    place = places["lost"]
    os.kill(pid := place.standby(), signal.SIGKILL)
    wait_until(lambda: not is_running(pid), "the standby's end")
    os.kill(place.seen(1)["pid"], signal.SIGKILL)
    assert place.seen(2)["early"] == []
    assert place.run.find(r"restart (\d)") == ["1"]


def test_a_promoted_standby_gets_one_of_its_own_which_ends_with_the_launcher(places):
    place = places["plain"]
    count = len(place.run.find("SEEN"))
    assert place.replace(count)[1]["early"] == ["liba", "libb"]
    last = place.standby(count + 1)
    place.run.process.terminate()
    place.run.wait()
    assert not is_running(last)


@pytest.mark.parametrize(("max_restarts", "standbys"), [(0, 0), (1, 1), (2, 2)])
def test_a_place_without_restarts_gets_no_standby(monkeypatch, max_restarts, standbys):
    """The first worker is killed, and the second has used one restart."""
    monkeypatch.setattr(standby, "QUIET_SECONDS", 0)
    monkeypatch.setattr(standby, "free_bytes", lambda: standby.FREE_BYTES_MIN)
    started = []

    class Counting(Launcher):
        def _spawn(self, environment, local_rank):
            started.append(standby.STANDBY in environment)
            return super()._spawn(environment, local_rank)

    async def until(condition):
        async with asyncio.timeout(WAIT_SECONDS):
            while not condition():
                await asyncio.sleep(0.01)

    async def launch():
        command = sys.executable, "-S", "-c", "import time; time.sleep(600)"
        options = {"workers": 1, "on_output": lambda *_: None, "standby": True}
        async with Counting(command, Config(), max_restarts=max_restarts, **options) as launcher:
            running = asyncio.create_task(launcher.run())
            await until(lambda: len(started) == 1 + bool(max_restarts))
            if max_restarts:
                (first := launcher.workers[0]).send_signal(signal.SIGKILL)
                await until(lambda: launcher.workers[0] is not first)
            await until(lambda: sum(started) == standbys)
            await asyncio.sleep(2 * standby.POLL_SECONDS)
            launcher.kill()
            await asyncio.gather(running, return_exceptions=True)

    asyncio.run(launch())
    assert sum(started) == standbys


@pytest.mark.gpu
def test_an_import_that_opens_a_cuda_context_is_left_to_the_script(tmp_path):
    libraries = {"liba": "import cupy", "libb": "import cupy; ARRAY = cupy.empty(8)"}
    place = Place(tmp_path, "import liba, libb\nreport()", **libraries)
    with place.run:
        assert place.replace()[1]["early"] == ["liba"]
