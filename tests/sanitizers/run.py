"""Builds the engine with sanitizers in build/sanitize, and runs its tests on that build.

    python tests/sanitizers/run.py address|thread [PYTEST ARGUMENTS]

Every process writes its findings to a file, and any such file fails the run: tests kill workers
and expect others to die, so an exit status would tell nothing.
"""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# The value of CMake's SANITIZE, and the runtime, which has to be loaded before all else.
KINDS = {"address": ("address,undefined", "libasan.so"), "thread": ("thread", "libtsan.so")}
FLAGS = "-O1 -D_GLIBCXX_ASSERTIONS -fno-sanitize-recover=undefined"
COMPILER = os.environ.get("CXX", "g++")
ENGINE_TESTS = [
    *("tests/engine/test_reduce.py", "tests/collectives", "tests/runtime", "tests/training"),
    "tests/network/test_hosts.py",
    *("tests/network/test_internode.py", "tests/telemetry/test_hangs.py"),
]
# These go through types and lengths, and not through what threads do.
VALUE_TESTS = ["tests/engine/test_reduce.py", "tests/collectives/test_collective_properties.py"]


def build(folder, sanitizers):
    settings = {
        "SANITIZE": sanitizers,
        "CMAKE_BUILD_TYPE": "Debug",
        "CMAKE_CXX_COMPILER": COMPILER,
        "CMAKE_CXX_FLAGS_DEBUG": FLAGS,
        "Python_EXECUTABLE": sys.executable,
    }
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *defines], check=True)
    jobs = len(os.sched_getaffinity(0))
    subprocess.run(["cmake", "--build", folder, "--parallel", str(jobs)], check=True)
    return folder / f"_engine{sysconfig.get_config_var('EXT_SUFFIX')}"


def library(name):
    return subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()


def environment(engine, runtime, findings):
    log = f"log_path='{findings}/process'"
    return os.environ | {
        "SANITIZED_ENGINE": str(engine),
        "PYTHONPATH": str(HERE),
        # Python does not link libstdc++, and the runtime looks for `throw` as it starts.
        "LD_PRELOAD": f"{library(runtime)} {library('libstdc++.so')}",
        # Python frees little at its exit. The tests count memory and descriptors themselves.
        # And the sanitizer would take faulthandler's signal stack for its own, and unmap it.
        "ASAN_OPTIONS": f"{log}:detect_leaks=0:use_sigaltstack=0:handle_abort=1",
        # Beside the address sanitizer, GCC's writes to stderr only. Its abort gets into the file.
        "UBSAN_OPTIONS": f"{log}:abort_on_error=1:print_stacktrace=1",
        "TSAN_OPTIONS": f"{log}:suppressions='{HERE}/thread.supp':die_after_fork=0",
    }


def main(kind=None, *arguments):
    if kind not in KINDS:
        return __doc__
    sanitizers, runtime = KINDS[kind]
    folder = ROOT / "build" / "sanitize" / kind
    engine, findings = build(folder, sanitizers), folder / "findings"
    shutil.rmtree(findings, ignore_errors=True)
    findings.mkdir()
    # The runtimes need address ranges that randomisation may have given away.
    command = ["setarch", platform.machine(), "--addr-no-randomize", sys.executable, "-m", "pytest"]
    command += ["-m", "not slow and not soak and not gpu and not unsanitized"]
    command += [f"--deselect={path}" for path in VALUE_TESTS if kind == "thread"]
    command += ["-o", f"testpaths={' '.join(ENGINE_TESTS)}", *arguments]
    status = subprocess.call(command, cwd=ROOT, env=environment(engine, runtime, findings))
    reports = sorted(findings.iterdir())
    if reports:
        print(reports[0].read_text(errors="replace"))
        return f"{len(reports)} processes have findings, in {findings}; the first is above"
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
