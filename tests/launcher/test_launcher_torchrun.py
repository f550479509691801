"""`elastic-comm run` in torchrun's place: its variables, and restarts of a fixed group."""

import json

from support.commands import Command, assert_refused
from support.services import ControllerProcess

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


def environments(folder, *options):
    with Command("run", *options, write(folder, PRINTS_ENVIRONMENT), env={"RANK": "9"}) as run:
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
