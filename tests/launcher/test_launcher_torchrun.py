"""`elastic-comm run` in torchrun's place: its variables, and restarts of a fixed group."""

import json
import os
from types import SimpleNamespace

import pytest
import typer
from support.commands import Command, assert_refused
from support.services import ControllerProcess

from elastic_comm import cli
from elastic_comm.config import Config
from elastic_comm.core import gpu_probe
from elastic_comm.launcher import torchrun_options
from elastic_comm.launcher.torchrun import Nodes

PRINTS_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"
# Rank 0 serves as PyTorch's store does, whatever the backend.
FAILS_IN_RANK_1 = """
import os, socket, sys, time
rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
print("attempt", attempt)
if attempt == sys.argv[1]:
    sys.exit()
if rank == "0":
    server = socket.create_server(address)
    time.sleep(600)
while socket.socket().connect_ex(address):
    time.sleep(0.01)
sys.exit(7)
"""
TRAINS = """
import elastic_comm as ec
with ec.init():
    print("trained")
"""


def write(folder, source):
    (folder / "script.py").write_text(source)
    return folder / "script.py"


def environments(folder, *options, **variables):
    variables["RANK"] = "9"
    with Command("run", *options, write(folder, PRINTS_ENVIRONMENT), env=variables) as run:
        assert run.wait() == 0
    return [json.loads(line) for _, line in sorted(run.find(r"^\[(\d)\] (.*)"))]


def test_workers_get_torchruns_variables(tmp_path):
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"
    first, second = environments(tmp_path, "--standalone", "--nproc_per_node=2")
    assert [second[name] for name in names] == ["1", "2", "1", "2", "0", "127.0.0.1"]
    assert first["MASTER_PORT"] == second["MASTER_PORT"]

    hosts = "--nnodes", 3, "--node-rank", 1, "--master-addr", "localhost"
    _, second = environments(tmp_path, "-n", 2, *hosts)
    assert [second[name] for name in names] == ["3", "6", "1", "2", "1", "localhost"]
    # So that `ec.init` refuses, where each host would train alone.
    assert second["ELASTIC_COMM_SIZE"] == "6" and "ELASTIC_COMM_CONTROLLER" not in second
    assert_refused("run", "--nnodes", 2, __file__, sentence="needs --node-rank and --master-addr")


def test_a_launcher_among_others_makes_up_no_rank_and_once_starts_no_finished_job(tmp_path):
    with ControllerProcess() as controller:
        shared = "--controller", controller.address
        [seen] = environments(tmp_path, *shared, "--size", 2)
        assert seen["LOCAL_RANK"] == "0" and not {"RANK", "WORLD_SIZE"} & seen.keys()
        for expected in ("trained", "has already finished"):
            with Command("run", "--once", *shared, write(tmp_path, TRAINS)) as run:
                assert run.wait() == 0
            assert run.find("trained|has already finished") == [expected]


def test_a_fixed_group_starts_again_as_a_whole_until_its_restarts_are_spent(tmp_path):
    script = write(tmp_path, FAILS_IN_RANK_1)
    with (
        Command("run", "-n", 2, script, 1) as cured,
        Command("run", "-n", 2, "--max-restarts", 0, script, 1) as hopeless,
    ):
        assert (cured.wait(), hopeless.wait()) == (0, 1)
    assert cured.find(r"attempt (\d)") == ["0", "0", "1", "1"]
    assert hopeless.find(r"attempt (\d)") == ["0", "0"]
    assert "exited with status 7" in hopeless.last_words


def test_pet_variables_stand_in_for_flags_and_flags_win(tmp_path):
    names = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_MAX_RESTARTS"
    values = {"NNODES": "3:3", "NPROC_PER_NODE": "2", "NODE_RANK": "1", "MAX_RESTARTS": "7"}
    values |= {"MASTER_ADDR": "localhost", "MASTER_PORT": "1234"}
    variables = {f"PET_{name}": value for name, value in values.items()}
    _, second = environments(tmp_path, **variables)
    assert [second[name] for name in names] == ["3", "6", "localhost", "1234", "7"]
    [only] = environments(tmp_path, "-n", 1, "--nnodes", "1:1", "--node-rank", 0, **variables)
    assert (only["RANK"], only["WORLD_SIZE"]) == ("0", "1")


def test_a_pet_variable_without_effect_is_named(tmp_path):
    with Command("run", write(tmp_path, ""), env={"PET_RDZV_ID": "7"}) as run:
        assert run.wait() == 0
    assert run.find("PET_RDZV_ID has no effect here: use --job NAME")


@pytest.mark.parametrize(
    ("gpus", "text", "count"), [(4, "auto", 4), (4, "gpu", 4), (4, "cpu", None), (0, "auto", None)]
)
def test_workers_are_counted_by_gpus_or_cores(monkeypatch, gpus, text, count):
    def get_count(pointer):
        pointer._obj.value = gpus
        return 0

    driver = SimpleNamespace(cuInit=lambda _: 0, cuDeviceGetCount=get_count)
    monkeypatch.setattr(gpu_probe, "_load_driver", lambda: driver if gpus else None)
    assert torchrun_options.count_workers(text) == (count or len(os.sched_getaffinity(0)))


@pytest.mark.parametrize(
    ("words", "env", "sentence"),
    [
        ("--nproc-per-node gpu", {"CUDA_VISIBLE_DEVICES": ""}, "is gpu, but"),
        ("", {"PET_NPROC_PER_NODE": "many"}, "PET_NPROC_PER_NODE) must be 1 to 1024, auto, gpu"),
        ("--nnodes 2:1", {}, "must be N or MIN:MAX"),
        ("--nnodes 1:2:3", {}, "must be N or MIN:MAX"),
        ("-n 8 --nnodes 2:4", {}, "--size 16 --min-size 16 --max-size 32"),
        ("", {"PET_NNODES": "2"}, "PET_NODE_RANK and PET_MASTER_ADDR"),
        ("--rdzv_endpoint=a:1", {}, "--rdzv_endpoint does not exist here: use --controller"),
        ("-t 3", {}, "-t does not exist here"),
        ("--max-sizes 3", {}, "--max-size"),
    ],
)
def test_torchruns_options_that_cannot_work_say_what_to_do(words, env, sentence):
    assert_refused("run", *words.split(), __file__, env=env, sentence=sentence)


def test_a_range_of_nodes_gives_way_to_the_jobs_sizes():
    config = Config(controller="a:1", max_size=32)
    assert torchrun_options.choose_nodes("2:4", 3, "a", None, 8, config) == Nodes()


def test_each_of_torchruns_flags_is_taken_or_explained():
    theirs = pytest.importorskip("torch.distributed.run").get_args_parser()._option_string_actions
    command = typer.main.get_command(cli._application()).commands["run"]
    ours = {flag: each for each in command.params for flag in each.opts}
    for flag in theirs.keys() - {"-h", "--help"}:
        if flag in ours:
            assert ours[flag].envvar == f"PET_{theirs[flag].dest.upper()}"
        else:
            assert torchrun_options.explain_flag(flag), flag
