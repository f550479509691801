"""With default settings a job is closed to the other users of its host, and open to its owner."""

import asyncio
import contextlib
import importlib
import io
import os
import socket
import sqlite3
import stat
import urllib.error

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from support.commands import ROOT, Command, assert_refused
from support.services import ControllerProcess, free_port, http_get
from support.workers import LONG_TIMEOUTS, Job, hear, tell, until
from test_access import METHODS

import elastic_comm as ec
from elastic_comm import cli
from elastic_comm.controller.rpc.server import serve
from elastic_comm.security import owner
from elastic_comm.security.tokens import new_token

OWNER, OTHER = 65533, 65534
REFUSAL = "only to the user who started it"
LAZY_IMPORTS = ("tools.monitor.top", "tools.monitor.timeline", "tools.monitor.display")
WORKER = ROOT / "tests/launcher/counting_worker.py"
SETTINGS = {f"ELASTIC_COMM_{name.upper()}": str(value) for name, value in LONG_TIMEOUTS.items()}


@pytest.fixture(autouse=True)
def other_users_exist():
    with open("/proc/self/uid_map") as ranges:
        if os.geteuid() or all(int(each.split()[2]) <= OTHER for each in ranges):
            pytest.skip("only root can start processes as other users")


def _become(user, function, *arguments):
    """The interpreter's files may be out of that user's reach, so all is imported first."""
    for name in (*LAZY_IMPORTS, *(f"cli.{command.module}" for command in cli.COMMANDS)):
        importlib.import_module(f"elastic_comm.{name}")
    os.setresuid(user, user, user)
    return function(*arguments)


def as_user(user, function, *arguments, **settings):
    with Job(None, **settings) as job:
        return job.start(_become, user, function, *arguments, init=False).result()


def run_command(*words):
    output = io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        pytest.raises(SystemExit) as ending,
    ):
        cli.main(words)
    return ending.value.code, output.getvalue()


def try_the_job(address, script_id):
    with pytest.raises(ec.ConfigError, match=REFUSAL):
        ec.init(address, "default", config={"script_id": script_id, **LONG_TIMEOUTS})
    commands = [["status"], ["top", "--once"], ["dump"], ["evict", "0"], ["abort"]]
    return [run_command(*words, "--controller", address, "--job", "default") for words in commands]


def scrape_status(address):
    try:
        return 200 if "elastic_comm_member_info" in http_get(f"http://{address}/metrics") else None
    except urllib.error.HTTPError as refusal:
        return refusal.code


def test_another_user_cannot_join_read_or_end_a_launchers_job_and_its_owner_can(tmp_path):
    with Command("run", "-n", 2, WORKER, tmp_path / "never", env=SETTINGS) as run:
        [address] = run.expect(r"controller at (\S+)\n")
        run.expect("is one of 2", 2)
        controller = ControllerProcess()
        controller.address = address
        record = controller.status("default").record
        for status, output in as_user(
            OTHER, try_the_job, address, record.spec.shared_settings["script"]
        ):
            assert status == 2 and REFUSAL in output
        assert controller.status("default").record == record

        metrics = record.members[0].metrics_address
        assert (as_user(OTHER, scrape_status, metrics), scrape_status(metrics)) == (403, 200)
        for words in (["status"], ["dump", "-o", tmp_path / "dump"], ["evict", 1], ["abort"]):
            with Command(*words, "--controller", address) as command:
                assert command.wait() == 0
        assert run.wait() == 1 and "aborted by an operator" in run.last_words
    assert stat.S_IMODE((tmp_path / "dump").stat().st_mode) == 0o600


def call_every_rpc(address):
    """Returns those that were denied. The others find no such job, or the request incomplete."""
    refused = set()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for method in METHODS:
            call = channel.unary_unary(f"/{method.containing_service.full_name}/{method.name}")
            try:
                call(GetMessageClass(method.input_type)(job="job").SerializeToString(), timeout=30)
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.PERMISSION_DENIED:
                    refused.add(method.name)
                else:
                    assert error.code().name in ("NOT_FOUND", "INVALID_ARGUMENT"), error.details()
    return refused


def denied(user, address):
    return as_user(user, call_every_rpc, address)


def serve_until_told(listen):
    async def serving():
        async with serve(listen) as server:
            tell(server.address)
            await asyncio.to_thread(hear)

    asyncio.run(serving())


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
def test_every_rpc_is_for_the_controllers_user_and_root(listen):
    if "::" in listen:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6")
    with Job(None) as job:
        address = job.start(_become, OWNER, serve_until_told, listen, init=False).hear()
        assert denied(OTHER, address) == {method.name for method in METHODS}
        assert denied(OWNER, address) == denied(0, address) == set()


def test_insecure_admits_anybody_but_gives_no_stacks():
    with ControllerProcess("--insecure") as controller:
        assert denied(OTHER, controller.address) == {"Dump"}
        assert denied(0, controller.address) == set()


def test_a_token_lets_other_users_share_a_controller():
    token = new_token()
    with ControllerProcess(env={"ELASTIC_COMM_TOKEN": token}) as controller:
        words = "status", "--controller", controller.address
        assert as_user(OTHER, run_command, *words, token=token) == (0, "no jobs\n")


def tell_metrics_address(comm):
    tell(comm._worker.agent.lifecycle.member.metrics_address)
    hear()


def await_scrape(address):
    return until(lambda: scrape_status(address) == 200, "the metrics to be published")


@pytest.mark.parametrize("by", ["controller", "worker"])
def test_metrics_are_published_by_asking_for_a_port(by):
    flags, settings = (
        (["--metrics-port", 0], {}) if by == "controller" else ([], {"metrics_port": free_port()})
    )
    with ControllerProcess(*flags) as controller, Job(controller.address, **LONG_TIMEOUTS) as job:
        address = job.start(tell_metrics_address, size=1, **settings).hear()
        assert as_user(OTHER, await_scrape, address)


def connect_and_close(address):
    with socket.create_connection(address):
        tell()
        hear()


def test_a_closed_socket_which_the_kernel_lists_as_roots_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as listener, Job(None) as job:
        address = listener.getsockname()
        client = job.start(_become, OTHER, connect_and_close, address, init=False)
        client.hear()
        connection, peer = listener.accept()
        with connection, socket.create_connection(address) as own:
            assert owner.is_owner(own.getsockname(), address[1])
            assert not owner.is_owner(peer, address[1])
            client.tell()
            client.result()
            assert not owner.is_owner(peer, address[1])


def test_a_store_that_belongs_to_another_user_is_refused(tmp_path):
    sqlite3.connect(file := tmp_path / "controller.sqlite").close()
    os.chown(file, OTHER, OTHER)
    words = "controller", "--listen", "127.0.0.1:0", "--data-dir", tmp_path
    assert_refused(*words, sentence="controller.sqlite belongs to another user")
