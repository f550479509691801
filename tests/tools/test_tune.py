"""`elastic-comm tune` as its users run it, its verdicts, and the file that it writes."""

import json
import random
import socket
import tomllib

import pytest
from support.commands import Command, assert_refused

from elastic_comm import cli
from elastic_comm.algorithms.topology import Topology
from elastic_comm.config import Config
from elastic_comm.config.tuning import CHOICES, Shape
from elastic_comm.core.calls import TYPE_NAMES, Collective, Signature
from elastic_comm.cuda.intranode.plans import geometry_for
from elastic_comm.dispatch.routing import Query
from elastic_comm.tools.tune import candidates, settings_file, verdict
from elastic_comm.tools.tune.report import summary
from elastic_comm.tools.tune.trials import Trials

QUICK = ("--seconds", 1e-5, "--rounds", 7)
TOKEN = "a-token-that-no-report-shows"
SHAPE = Shape("cpu", 2, 1, "shm")
# The calls are real, but their times follow from the algorithm that the engine was last given.
WITH_KNOWN_TIMES = """
import sys
from elastic_comm import cli
from elastic_comm.backend import executor
from elastic_comm.tools.bench import sweep

choose, wrong_elements, last = executor.choose, sweep.CheckedCall.wrong_elements, {}

def noting(collective, *where, nbytes, **how):
    choice = choose(collective, *where, nbytes=nbytes, **how)
    if nbytes >= 1024:
        last.update(name=choice.algorithm, nbytes=nbytes)
    return choice

def seconds(*_):
    return 1e-3 if last["name"] == "ring" and 2048 <= last["nbytes"] <= 4096 else 2e-3

executor.choose, sweep.CheckedCall.seconds_per_call = noting, seconds
if sys.argv[1] == "faulty":
    sweep.CheckedCall.wrong_elements = lambda call: wrong_elements(call) + (last["name"] == "ring")
cli.main(sys.argv[2:])
"""


def test_every_collective_is_timed_checked_and_reported(tmp_path):
    site, report = tmp_path / "site.toml", tmp_path / "report.json"
    site.write_text(before := f'# Ours.\ntoken = "{TOKEN}"\nalgo = "tree"  # For now.\n')
    files = ("--config", site, "--output", site, "--report", report)
    with Command("tune", "-n", 2, "-b", 64, "-e", 64, *QUICK, *files) as command:
        assert command.wait() == 0
        assert command.find(r"^all_reduce +one_shot +two_shot +ring +tree .* choice$")
        assert command.find(r"^64 B +\*[\d.]+ +\(\d+%\)( +[\d.]+ +\(\d+%\)){4} +-")
    found = json.loads(text := report.read_text())
    assert [row["collective"] for row in found["rows"]] == list(CHOICES["cpu"])
    (table,) = Config.load(site).tuning
    assert table.shape == Shape(**found["shape"]) == SHAPE
    for row in found["rows"]:
        assert len(row["time_us"]) > 1 and not any(row["wrong"].values())
        assert all(len(times) == 7 and min(times) > 0 for times in row["time_us"].values())
        assert table.choice(row["collective"], row["bytes"]) == row["choice"]
    assert site.read_text().startswith(before)
    assert found["hosts"][0]["ranks"] == 2 and "numpy" in found["hosts"][0]["versions"]
    for private in (TOKEN, str(tmp_path), f'"{socket.gethostname()}"'):
        assert private not in text


def with_known_times(folder, kind):
    (script := folder / "worker.py").write_text(WITH_KNOWN_TIMES)
    words = ("tune", "all_reduce", "-b", "1K", "-e", "8K", *QUICK, "--output", folder / "site.toml")
    words += ("--report", folder / "report.json")
    env = {"ELASTIC_COMM_TRANSPORTS": "tcp"}
    return Command("run", "-n", 2, "--max-restarts", 0, script, kind, *words, env=env)


def test_under_the_launcher_rank_0_writes_the_winners(tmp_path):
    with with_known_times(tmp_path, "sound") as command:
        assert command.wait() == 0
        assert len(command.find("ring, 2.00x")) == 2
        assert len(command.find("beaten in 2 of 4 cases")) == 1
    shape = {"device": "cpu", "ranks": 2, "hosts": 1, "transports": "tcp"}
    written = tomllib.loads((tmp_path / "site.toml").read_text())
    assert written == {"tuning": [shape | {"all_reduce": {"2K-8K": "ring"}}]}


def test_a_wrong_result_is_reported_and_makes_no_table(tmp_path):
    with with_known_times(tmp_path, "faulty") as command:
        assert command.wait() != 0
        assert command.find("1 WRONG") and command.find("4 elements were wrong")
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert [(row["wrong"]["ring"], row["choice"]) for row in rows] == [(1, None)] * 4
    assert not (tmp_path / "site.toml").exists()


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        ("sendrecv -n 2", "the collective 'sendrecv' is not one of all_reduce"),
        ("barrier -n 2 --device cuda", "the collective 'barrier' is not one of"),
        ("-n 1", "two ranks or more"),
        ("-n 2 --rounds 6", "'--rounds'"),
        ("-n 2 --seconds 0", "--seconds must be above 0"),
        ("-n 2 -b 2M -e 1M", "-b 2M is above -e 1M"),
        ("reduce -n 2 -b 5 -e 7", "no size from -b to -e"),
        ("-n 2 -e 999999G", "lower -e"),
        ("-n 2 --output missing/site.toml", "--output cannot write"),
        ("-n 2 --output train.py", "train.py: Expected '='"),
        ("-n 2 --report .", "--report cannot write"),
        ("-n 2 --report a --output ./a", "name the same file"),
    ],
)
def test_bad_input_gets_one_sentence(arguments, sentence, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("import torch\n")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["tune", *arguments.split()])
    printed = capsys.readouterr()
    assert (printed.out, len(printed.err.splitlines())) == ("", 1)
    assert sentence in printed.err


def test_alone_it_has_nothing_to_time():
    assert_refused("tune", sentence="needs two ranks or more")


def test_only_a_steady_gain_replaces_the_default():
    def choice(previous=None, **times):
        return verdict.choose({"usual": [100] * 11, **times}, "usual", previous)

    assert [verdict.wins_needed(rounds) for rounds in (6, 7, 11, 20)] == [7, 7, 10, 16]
    assert choice(a=[96] * 11) is choice(a=[50] * 9 + [100] * 2) is None
    assert choice(a=[90] * 10 + [900]) == "a"
    assert choice(a=[80] * 11, b=[78] * 11) == choice("a", a=[80] * 11, b=[70] * 11) == "b"
    assert choice("a", a=[80] * 11, b=[78] * 11) == "a"


def test_noise_alone_seldom_wins():
    dice = random.Random(1)
    trials = (
        {name: [dice.lognormvariate(0, 0.5) for _ in range(11)] for name in "ab"}
        for _ in range(2000)
    )
    assert sum(verdict.choose(times, "a", None) is not None for times in trials) <= 20


def test_the_candidates_on_the_host_are_those_that_a_table_could_choose():
    one, two = (
        candidates.on_host(Collective.GATHER, Topology(d), 64) for d in ((0,) * 4, (0, 0, 1, 1))
    )
    assert (sorted(one), sorted(two)) == (
        ["one_shot", "ring"],
        ["hierarchical", "one_shot", "ring"],
    )
    assert candidates.on_host(Collective.ALL_GATHER, Topology(tuple(range(4096))), 1 << 30) == []


def test_the_candidates_on_the_gpu():
    usual, kernels = ("cuda", "shm", "tcp"), geometry_for(0, 8, 32, False, "auto")

    def names(
        nbytes,
        collective=Collective.ALL_REDUCE,
        geometry=kernels,
        nccl=True,
        dtype="uint8",
        **changes,
    ):
        query = Query(collective, True, usual, 8, True)._replace(**changes)
        signature = Signature(collective, TYPE_NAMES.index(dtype), elements=nbytes)
        return " ".join(candidates.on_gpu(signature, query, geometry, nccl))

    assert names(1024) == "packets one_shot two_shot nccl"
    assert names(1 << 26) == "two_shot one_shot nccl"
    assert names(1024, Collective.BROADCAST, nccl=False) == "packets one_shot two_shot"
    assert names(1024, geometry=geometry_for(0, 8, 32, True, "auto")) == "one_shot nccl"
    assert names(1024, geometry=kernels._replace(is_ring=True)) == "cuda nccl"
    assert names(1024, geometry=None, shares_memory=False) == "cuda nccl"
    assert (
        names(1024, geometry=None, shares_memory=False, transports=(*usual, "nccl")) == "nccl cuda"
    )
    far = {"geometry": None, "shares_memory": False, "dtype": "float16"}
    assert names(1024, **far) == "cuda nccl nccl_half"
    assert names(1024, **far, transports=(*usual, "nccl")) == "nccl_half cuda nccl"


def rows(collective, **choices):
    """A keyword is `at` and the bytes."""
    return [
        {"collective": collective, "bytes": int(key[2:]), "choice": choice}
        for key, choice in choices.items()
    ]


HEAD = 'device = "cpu"\nranks = 2\nhosts = 1\ntransports = "shm"\n'
OTHER = f'# The large job.\n[[tuning]]\n{HEAD.replace("2", "8")}barrier = "tree"  # By hand.\n'


@pytest.mark.parametrize(
    "layout",
    [
        '[tuning.all_reduce]\n4-32 = "ring"\n1M-2M = "tree"\n',
        'all-reduce = { "4 B - 32 B" = "ring", 1M-2M = "tree" }\n',
        'all_reduce.4-32 = "ring"\nall_reduce.1M-2M = "tree"\n',
    ],
)
def test_a_second_run_changes_only_what_it_has_timed(layout, tmp_path):
    top = '# Größe.\njob = "gpt"  # Ours.\n\n'
    (path := tmp_path / "site.toml").write_text(
        f"{top}[[tuning]]\n{HEAD}{layout}\n{OTHER}", "utf-8"
    )
    timed = rows("all_reduce", at8=None, at32="ring", at64="tree") + rows("gather", at4="ring")
    settings_file.write(path, SHAPE, timed + rows("barrier", at0="tree"))
    ours, _ = Config.load(path).tuning
    assert ours.ranges("all_reduce") == {
        "4-8": "ring",
        "16-64": "ring",
        "64-128": "tree",
        "1M-2M": "tree",
    }
    assert (ours.ranges("gather"), ours.choice("barrier", 0)) == ({"4-8": "ring"}, "tree")
    settings_file.write(path, SHAPE, rows("barrier", at0=None) + rows("gather", at4=None))
    settings_file.write(path, SHAPE._replace(device="cuda"), rows("gather", at4="nccl"))
    ours, _, on_gpu = Config.load(path).tuning
    assert {entry.collective for entry in ours.entries} == {"all_reduce"}
    assert on_gpu.ranges("gather") == {"4-8": "nccl"}
    text = path.read_text("utf-8")
    assert text.startswith(top) and all(line in text for line in OTHER.splitlines())


@pytest.mark.parametrize(
    "text", ["", 'job = "a"', 'tuning = []\njob = "a"\n', '\ufeffjob = "a"\r\n']
)
def test_a_file_keeps_its_settings_its_mode_and_its_link(text, tmp_path):
    (real := tmp_path / "real.toml").write_text(text, "utf-8")
    real.chmod(0o640)
    (link := tmp_path / "site.toml").symlink_to(real)
    settings_file.write(link, SHAPE, rows("reduce", at4="ring"))
    found = Config.load(real)
    assert (found.job, found.tuning[0].choice("reduce", 4)) == ("a" if text else "default", "ring")
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert sorted(tmp_path.iterdir()) == [real, link]


def test_on_the_gpu_the_choice_at_a_large_last_size_holds_for_all_larger_ones(tmp_path):
    def open_ended(device, largest):
        trials = Trials(["all_gather"], 4, largest, device, False, 0.1, 7)
        return [case.nbytes for case in trials.cases(3) if trials.stands_for_larger(case)]

    assert open_ended("cuda", 128 << 20) == [96 << 20]
    assert open_ended("cuda", 1 << 20) == open_ended("cpu", 128 << 20) == []
    [row] = rows("all_gather", at33554432="nccl")
    path = tmp_path / "site.toml"
    settings_file.write(path, SHAPE._replace(device="cuda"), [row | {"holds_above": True}])
    assert Config.load(path).tuning[0].ranges("all_gather") == {"32M-1024G": "nccl"}


def test_the_summary_says_what_more_rounding_would_gain():
    times = {"cuda": [30, 30], "nccl": [20, 20], "nccl_half": [10, 10]}
    row = {"default": "cuda", "choice": "nccl", "withheld": "nccl_half", "time_us": times}
    assert "up to 2.00x" in (text := summary([row])) and "--allow-rounding" in text
    assert "rounding" not in summary([row | {"withheld": None}])
