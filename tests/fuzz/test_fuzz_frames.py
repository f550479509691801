"""Fuzzes the engine's parsers under AddressSanitizer. `make fuzz` does so for longer."""

import os
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.commands import ROOT
from support.services import require_program

HERE = Path(__file__).parent
ENGINE = ROOT / "engine"
BUILD = ROOT / "build" / "fuzz"
SECONDS = float(os.environ.get("FUZZ_SECONDS", 5))
SANITIZE = [
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-D_GLIBCXX_ASSERTIONS",
    "-Og",
]
COVERAGE = ["-fsanitize-coverage=trace-pc"]


def needed_files():
    """Found by following the harness's includes."""
    found, unread = set(), [HERE / "frames.cpp"]
    while unread:
        for name in re.findall(r'#include "([\w/]+)\.h"', unread.pop().read_text()):
            parts = {HERE / f"{name}.h", ENGINE / f"{name}.h", ENGINE / f"{name}.cpp"}
            # A source without a header of its own continues the one that it is named after.
            parts |= {p for p in ENGINE.glob(f"{name}_*.cpp") if not p.with_suffix(".h").exists()}
            parts -= set(ENGINE.glob("reduce/*.cpp"))
            unread += [part for part in parts - found if part.exists()]
            found.update(unread)
    return sorted(found)


def build():
    compiler = [require_program("g++", "apt-get install g++"), "-std=c++20", "-g1", "-pthread"]
    files = needed_files()
    headers_changed = max(file.stat().st_mtime for file in files if file.suffix == ".h")
    BUILD.mkdir(parents=True, exist_ok=True)

    def compiled(source, flags, suffix=".o"):
        prefix = "" if source.parent == HERE else f"{source.parent.name}-"  # Names recur.
        made = BUILD / f"{prefix}{source.name}{suffix}"
        if not made.exists() or made.stat().st_mtime < max(source.stat().st_mtime, headers_changed):
            subprocess.run([*compiler, *flags, f"-I{ENGINE}", "-c", source, "-o", made], check=True)
        return made

    # Parsing the standard headers anew for each file would take twice as long as all the rest.
    compiled(HERE / "standard.h", SANITIZE, ".gch")
    checked = [*SANITIZE, "-include", BUILD / "standard.h"]
    flags = {HERE / "frames.cpp": checked, HERE / "fuzzer.cpp": ["-O1"]}
    flags |= {file: checked + COVERAGE for file in files if file.suffix == ".cpp"}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compiled, flags, flags.values()))
    subprocess.run([*compiler, *SANITIZE, *objects, "-o", BUILD / "frames"], check=True)
    return BUILD / "frames"


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 600)
def test_no_bytes_from_a_peer_corrupt_memory_or_arrive_in_the_wrong_place():
    fuzzer, seed = build(), random.getrandbits(32)
    crash = BUILD / f"crash-{seed}"
    run = subprocess.run([fuzzer, str(SECONDS), str(seed), crash], capture_output=True, text=True)
    assert run.returncode == 0, f"{run.stderr}\nTo see it again: {fuzzer} {crash}"
    print(run.stdout)
    totals = dict(line.split() for line in run.stdout.splitlines())
    for reached in ("tcp_slices", "rdma_slices", "shm_slices", "refused", "notices"):
        assert int(totals[reached]) > 0, f"the fuzzer never got as far as {reached}"
