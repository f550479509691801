"""The verbs transport, on Soft-RoCE devices in an emulated machine."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import ROOT
from support.services import require_program

HERE = Path(__file__).parent
PACKAGES = "apt-get install qemu-system-x86 busybox-static kmod xz-utils ibverbs-providers"


def require_file(path, how_to_get):
    if not Path(path).exists():
        require_program(path, how_to_get)


def test_the_declarations_of_verbs_match_the_librarys_header():
    require_file("/usr/include/infiniband/verbs.h", "apt-get install libibverbs-dev")
    compiler = require_program("g++", "apt-get install g++")
    options = ["-std=c++20", "-fsyntax-only", f"-I{ROOT / 'engine'}"]
    subprocess.run([compiler, *options, HERE / "verbs_abi_check.cpp"], check=True)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "files",
    [
        pytest.param(
            ["rings", "puts", "relays", "probes", "locked_memory"],
            marks=pytest.mark.slow,
            id="transport",
        ),
        pytest.param(["put_faults"], marks=pytest.mark.soak, id="put_faults"),
        pytest.param(["torch_backend"], marks=pytest.mark.soak, id="backend"),
        pytest.param(["relay_faults"], marks=pytest.mark.soak, id="relays"),
    ],
)
def test_on_soft_roce(files, tmp_path):
    """One boot runs them all, since starting Python there takes long."""
    for program in ("qemu-system-x86_64", "busybox", "depmod", "rdma"):
        require_program(program, PACKAGES)
    require_file("/etc/libibverbs.d/rxe.driver", PACKAGES)
    inner = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest"]
    inner += ["-p", "no:cacheprovider", "--durations=0"]
    inner += [HERE / "guest" / f"{file}.py" for file in files]
    guest = subprocess.run(
        ["env", "RXE_VM_TIMEOUT=1100", "RXE_VM_CPUS=2", HERE / "rxe-vm.sh", *inner],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert guest.returncode == 0, guest.stdout + guest.stderr
    assert "skipped" not in guest.stdout
