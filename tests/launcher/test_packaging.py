"""The package as users install it, in a virtual environment of its own."""

import subprocess
import sys
import zipfile

import pytest
from support.commands import ROOT
from support.services import require_program

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]


@pytest.fixture
def venv(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    return tmp_path / "venv/bin"


def assert_demo_passes(venv, cwd=None):
    demo = subprocess.run([venv / "elastic-comm", "demo"], cwd=cwd, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "bit for bit" in demo.stdout


def test_the_demo_passes_from_a_wheel_built_from_the_sdist(venv, tmp_path):
    subprocess.run([venv / "pip", "install", "--quiet", "build"], check=True)
    subprocess.run([venv / "pyproject-build", "--outdir", "dist", ROOT], check=True)
    [wheel] = tmp_path.glob("dist/*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"elastic_comm"}
    kernels = {f"elastic_comm/kernels/{path.name}" for path in ROOT.glob("kernels/*.cu*")}
    assert kernels and kernels <= set(names)
    subprocess.run([venv / "pip", "install", "--quiet", wheel], check=True)
    assert_demo_passes(venv)


def test_the_demo_passes_from_a_git_install_even_inside_a_checkout(venv):
    git = require_program("git", "apt-get install git")
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    subprocess.run([venv / "pip", "install", "--quiet", f"git+{ROOT.as_uri()}"], check=True)
    assert_demo_passes(venv)
    # A fresh checkout has the package's sources, but no compiled engine.
    subprocess.run([git, "clone", "--quiet", ROOT, "checkout"], check=True)
    assert_demo_passes(venv, cwd="checkout")
    script = "import elastic_comm as ec; print(ec.init().size)"
    assert subprocess.check_output([venv / "python", "-c", script], cwd="checkout") == b"1\n"
