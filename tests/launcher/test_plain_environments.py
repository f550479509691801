"""The package under an ASCII locale, and without its extras."""

import subprocess
import sys

import pytest
from support.commands import Command
from support.services import ControllerProcess
from support.workers import LONG_TIMEOUTS, Job, hear, tell

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def in_ascii(*arguments, status=0):
    with Command(*arguments, env=ASCII) as command:
        assert command.wait() == status
    assert "Traceback" not in command.output
    return command.output


def test_topo_escapes_what_the_locale_lacks_and_saves_it_whole(tmp_path):
    path, saved = tmp_path / "host.toml", tmp_path / "saved.toml"
    path.write_text('format = 1\n[gpu.GPU0]\nmodel = "prêtée"\n', encoding="utf-8")
    assert r"pr\xeat\xe9e" in in_ascii("topo", "--load", path, "--save", saved)
    assert "prêtée" in saved.read_text(encoding="utf-8")


def wait_in_a_job(comm):
    tell()
    hear()


def test_the_operators_commands_show_any_name():
    with ControllerProcess() as controller, Job(controller.address, **LONG_TIMEOUTS) as job:
        worker = job.start(wait_in_a_job, size=1, host="hôte" * 10)
        worker.hear()
        assert r"h\xf4te" in in_ascii(
            "status", "--controller", controller.address, "--job", job.name
        )
        in_ascii("top", "--controller", controller.address, "--job", job.name)
        worker.tell()
        worker.result()


@pytest.mark.parametrize("setting", ['job = "prêt"', 'token_file = "/prêt"'])
def test_a_setting_that_the_system_cannot_be_given_is_one_sentence(tmp_path, setting):
    path = tmp_path / "settings.toml"
    path.write_text(setting, encoding="utf-8")
    assert "LC_ALL=C.UTF-8" in in_ascii("run", "-n", 1, "--config", path, "-m", "this", status=2)


@pytest.mark.parametrize(
    ("package", "use", "extra"),
    [
        ("torch", "from elastic_comm.torch import Elastic", "torch"),
        ("safetensors", "from elastic_comm.torch import Elastic", "torch"),
        ("cupy", "ec.init(device=0)", "cuda1"),
        ("cupy", "ec.init_all([0])", "cuda1"),
        ("matplotlib", "main(['bench', '-n', '1', '--plot', 'a.png'])", "plot"),
    ],
)
def test_a_missing_extra_is_named_with_a_command_that_needs_no_index(tmp_path, package, use, extra):
    if package == "safetensors":
        pytest.importorskip("torch", reason="pip install '.[torch]'")
    start = "import sys, elastic_comm as ec; from elastic_comm.cli import main"
    script = f"{start}; sys.modules[{package!r}] = None; {use}"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=150
    )
    last_words = done.stderr.splitlines()[-1]
    assert f"needs {package}" in last_words.lower() and f"pip install '.[{extra}" in last_words
