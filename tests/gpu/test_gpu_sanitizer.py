"""The kernels under each tool of compute-sanitizer."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import ROOT
from support.services import ControllerProcess, require_program
from support.workers import until

pytestmark = [pytest.mark.gpu, pytest.mark.gpu_sanitizer]

# One for each process of a group. Ranks in one process would need their kernels to run at once.
TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck", "memcheck")
SECONDS = 100


@contextlib.contextmanager
def sanitized(tool, log, *arguments):
    command = [
        require_program("compute-sanitizer", "install the CUDA toolkit"),
        *("--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=elastic_comm"),
        # The library asks the driver questions to which an error is an answer.
        *("--report-api-errors", "no"),
        *(sys.executable, Path(__file__).with_name("sanitized_calls.py"), *arguments),
    ]
    path = os.pathsep.join(filter(None, (str(ROOT / "tests"), os.environ.get("PYTHONPATH"))))
    settings = {"cwd": log.parent, "env": {**os.environ, "PYTHONPATH": path}}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, start_new_session=True, **settings
        )
    try:
        yield process
    finally:
        # The tool's child is in its process group.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(f"{tool}:\n{log.read_text()[:4000]}")


def test_no_tool_finds_anything_in_any_kernel_or_protocol(tmp_path):
    logs = [tmp_path / f"{index}.log" for index in range(len(TOOLS))]
    with ControllerProcess() as controller, contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(sanitized(tool, logs[index], controller.address, str(index)))
            for index, tool in enumerate(TOOLS)
        ]
        assert [process.wait(SECONDS) for process in processes] == [0] * len(TOOLS)
    assert all("SUMMARY: 0 " in log.read_text() for log in logs)


def test_an_access_beyond_an_array_is_found(tmp_path):
    log = tmp_path / "log"
    # The process does not end by itself, since the tool has stopped its kernel.
    with sanitized("memcheck", log, "overrun"):
        until(lambda: "Invalid __global__ read" in log.read_text(), "the finding", SECONDS)
