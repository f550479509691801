"""Who is named when a job hangs, and what `dump` gets from ranks that are stuck."""

import asyncio
import contextlib
import ctypes
import itertools
import json
import logging
import socket
import time

import grpc
import numpy as np
import pytest
from support.commands import Command, assert_refused
from support.services import await_stop, http_get
from support.watched import scrape, seen, values
from support.workers import WAIT_SECONDS, hear, meet, results, tell, until

import elastic_comm as ec
from elastic_comm.backend import generation
from elastic_comm.config.parsers import split_address
from elastic_comm.controller.diagnosis.dump_client import GREETING, PROOF_BYTES, fetch_trace
from elastic_comm.core import call_record
from elastic_comm.core.calls import Collective, Purpose, Signature
from elastic_comm.proto import telemetry_pb2 as tpb
from elastic_comm.proto.telemetry_pb2_grpc import TelemetryStub
from elastic_comm.tools.monitor.timeline import timeline


def load_a_batch_for_ever():
    time.sleep(100)


def hold_the_gil_for_ever():
    ctypes.PyDLL(None).sleep(100)


def hang_in_step_three(comm):
    for step in comm.steps(5):
        with step:
            if step.index == 3:
                tell()
                hear()
                {1: load_a_batch_for_ever, 2: hold_the_gil_for_ever}.get(comm.rank, int)()
            comm.all_reduce(np.ones(5, np.float32))
        assert step.committed


def answers_to_a_dump(controller, job):
    with grpc.insecure_channel(controller.address, [("grpc.enable_http_proxy", 0)]) as channel:
        reply = TelemetryStub(channel).Dump(tpb.DumpRequest(job=job.name), timeout=30)
    return sum(member.HasField("trace") for member in reply.members)


def test_status_and_dump_name_the_ranks_that_have_not_entered(controller, job, tmp_path):
    hosts = ["a", "[red]b", "c", "d", "e"]
    workers = [job.start(hang_in_step_three, size=5, host=h) for h in hosts]
    for worker in workers:
        worker.hear()
    until(lambda: answers_to_a_dump(controller, job) == 5, "every stream of samples")
    for worker in workers:
        worker.tell()
    order = [each["host"] for each in seen(controller, job.name)["members"]]
    names = [f"rank {rank} on {host}" for rank, host in enumerate(order)]
    until(lambda: [s["culprits"] for s in seen(controller, job.name)["stalls"]] == [[1, 2]])
    stalled = values(
        scrape(controller.metrics_address), "stall_seconds", "rank", training_job=job.name
    )
    assert set(stalled) == {"1", "2"}
    (sleeper := workers[hosts.index(order[4])]).freeze()
    await_stop(sleeper.pid)

    where, output = ("--controller", controller.address, "--job", job.name), tmp_path / "dump.json"
    with Command("status", *where) as status, Command("dump", "-o", output, *where) as dump:
        assert status.wait() == dump.wait() == 0
    sentence = f"{names[1]}, {names[2]} have not entered all_reduce(float32[5], op=sum)"
    assert sentence in status.output and sentence in dump.output
    _, loader, holder, frozen, waiters, _ = dump.output.split("\n\n")
    assert loader.startswith(f"{names[1]}: after the end") and "load_a_batch_for_ever" in loader
    assert holder.startswith(names[2]) and "holds the GIL" in holder
    assert "hold_the_gil_for_ever" in holder
    assert frozen.startswith(f"{names[4]}: no answer")
    assert waiters.startswith(f"{names[0]}, {names[3]}: in all_reduce")

    events = json.loads(output.read_text())["traceEvents"]
    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert list(processes.values()) == names[:4]
    in_flight = {processes[e["pid"]] for e in events if e["name"].endswith("(in flight)")}
    assert in_flight == {names[0], names[3]}
    assert sum(event["name"] == "step 2" for event in events) == 4


def skip_a_call(comm, in_child):
    group = comm.split(0, comm.rank) if in_child else comm
    group.barrier()
    meet(4)
    if comm.rank == 2:
        return hear()
    with pytest.raises(ec.Timeout) as caught:
        group.all_reduce(np.ones(1 << 12, np.int32), timeout=3)
    return str(caught.value)


@pytest.mark.parametrize("in_child", [False, True])
def test_a_timeout_names_the_rank_that_skipped_the_call(job, in_child):
    workers = job.start_all(4, skip_a_call, in_child, algo="ring", host="h")
    for message in results([workers[0], workers[1], workers[3]]):
        assert "waiting for rank 2 on h in all_reduce(int32[4096], op=sum)" in message
        assert in_child or message.endswith("; rank 2 on h has not entered it (call 2)")


def skip_to_the_vote(comm):
    generation.MISMATCH_GATHER_SECONDS = WAIT_SECONDS  # It would not wait for a rank that is late.
    with pytest.raises(ec.MismatchError) as caught:
        for step in comm.steps(1):
            with step:
                meet(3)  # Or the error may reach a rank before the step, which then makes no call.
                if comm.rank != 1:
                    comm.all_reduce(np.ones(1))
    return str(caught.value)


def test_a_rank_that_skips_a_call_and_goes_on_is_named_by_all(job):
    for message in job.run(3, skip_to_the_vote, host="h"):
        assert "; rank 1 on h called the end of a step" in message


def wait_in_a_chain(comm):
    child = comm.split(comm.rank // 2, comm.rank)
    if comm.rank == 0:
        child.barrier()
    elif comm.rank == 1:
        comm.recv(np.ones(1, np.int8), 3)
    hear()


def test_a_stall_is_followed_through_children_and_receives(controller, job):
    def two_stalls():
        summary = seen(controller, job.name)
        return summary and len(summary["stalls"]) == 2 and summary["stalls"]

    job.start_all(4, wait_in_a_chain, host="h")
    assert [(s["detail"], s["culprits"]) for s in until(two_stalls)] == [
        ("rank 1 on h waits for rank 3 on h in recv(int8[1])", [3]),
        ("rank 1 on h has not entered barrier() (call 1)", []),
    ]


def test_the_record_is_bounded_and_keeps_calls_in_flight():
    with ec.init() as comm:
        recorder, native = comm._worker.agent.engine.recorder, comm._worker.group.generation.native
        on_gpu = Signature(Collective.ALL_REDUCE, 11, 0, Purpose.CUDA, 0, 250)
        first, second, third = (native.enter(on_gpu, True) for _ in range(3))
        for _ in range(5000):
            comm.barrier()
        entries = call_record.decode(recorder.entries())
        assert len(entries) == 2048 and entries[-1].number == 5003
        assert [
            each.number for each in call_record.decode(call_record.trim(recorder.entries(), 4))
        ] == [
            1,
            2,
            3,
            5003,
        ]
        assert str(entries[0]) == "all_reduce(float32[250], op=sum, on the GPU)"

        # A call on the computing stream blocks it; of those on other streams, only the last does.
        _, before, _ = recorder.times()
        for number, seconds, overlapped in ((first, 1, False), (second, 2, True), (third, 4, True)):
            native.leave(number, seconds * 10**9, False, overlapped)
        recorder.settle()
        _, blocked, hidden = recorder.times()
        assert (blocked - before, hidden) == pytest.approx((5, 2), abs=0.01)
        assert recorder.collectives()["all_reduce", "cuda"][:3] == pytest.approx((3, 7, 3000))
        assert recorder.oldest_pending(comm.generation) is None


def test_the_timeline_aligns_clocks_and_keeps_overlapping_calls_apart():
    def trace(clock, *spans):
        blank = call_record.Entry(*[0] * len(call_record.Entry._fields))._replace(
            state=call_record.State.DONE
        )
        entries = (
            blank._replace(began=clock + began, ended=clock + ended, number=number)
            for number, (began, ended) in enumerate(spans)
        )
        data = b"".join(call_record._ENTRY.pack(*entry) for entry in entries)
        return tpb.MemberTrace(trace=tpb.Trace(entries=data, clock_nanoseconds=clock + 10**6))

    early, late = trace(0, (1000, 9000), (2000, 12000)), trace(10**15, (8000, 9000), (11000, 12000))
    late.received_at = 0.5
    events = timeline("job", tpb.DumpReply(members=[early, late]))["traceEvents"]
    slices = [(e["pid"], e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"]
    assert slices == [(1, 1, 0, 8), (1, 2, 1, 10), (2, 1, 7, 1), (2, 1, 10, 1)]


def test_dump_says_what_is_wrong_with_its_input(controller):
    where = "--controller", controller.address
    assert_refused("dump", *where, "--job", "none", sentence="the controller has no job 'none'")


def train_and_count_log_lines(comm):
    lines, handler = [], logging.Handler()
    handler.emit = lines.append
    logging.getLogger("elastic_comm").addHandler(handler)
    logging.getLogger("elastic_comm").setLevel(logging.INFO)
    agent = comm._worker.agent
    dump_server = agent.metrics.reporter._dump_server
    tell((agent.lifecycle.member.metrics_address, dump_server.address, dump_server.key))
    hear()
    for step in comm.steps(300):
        with step:
            comm.barrier()
        assert step.committed
    tell(len(lines))
    hear()


def test_stalled_scrapers_and_wrong_keys_get_nothing_and_stop_nothing(controller, job):
    worker = job.start(train_and_count_log_lines, size=1)
    metrics, dump_server, key = worker.hear()
    with contextlib.ExitStack() as stack:

        def connect(address, words=b""):
            visitor = stack.enter_context(socket.create_connection(split_address(address), 10))
            visitor.sendall(words)
            return visitor

        for address, _ in itertools.product((metrics, controller.metrics_address), range(20)):
            connect(address, b"GET /metr")
        connect(dump_server)
        worker.tell()
        assert worker.hear() == 0
        assert "elastic_comm_step_seconds_count" in http_get(f"http://{metrics}/metrics")
        assert metrics in http_get(f"http://{controller.metrics_address}/targets")
        assert asyncio.run(fetch_trace(dump_server, "0" * len(key))) is None
        assert until(lambda: asyncio.run(fetch_trace(dump_server, key))).entries
        connect(dump_server)
        worker.tell()
        worker.result()


async def test_the_network_sees_neither_key_nor_trace_and_a_proof_serves_once(job):
    _, dump_server, key = job.start(train_and_count_log_lines, size=1).hear()
    sent, received = bytearray(), bytearray()

    async def copy(source, sink, seen):
        with contextlib.closing(sink):
            while data := await source.read(1 << 16):
                seen += data
                sink.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*split_address(dump_server))
        await asyncio.gather(copy(reader, far_writer, sent), copy(far_reader, writer, received))

    async with (
        await asyncio.start_server(relay, "127.0.0.1") as server,
        asyncio.timeout(WAIT_SECONDS),
    ):
        # The dump server waits only half a second for a proof.
        while not await fetch_trace(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", key):
            del sent[:], received[:]
    assert len(sent) == PROOF_BYTES and key.encode() not in sent and bytes.fromhex(key) not in sent
    assert len(received) > GREETING.size and b"ec-dump" not in received[GREETING.size :]
    with socket.create_connection(split_address(dump_server), WAIT_SECONDS) as again:
        again.sendall(sent)
        assert again.recv(GREETING.size, socket.MSG_WAITALL) != received[: GREETING.size]
        assert again.recv(1) == b""


async def test_the_controller_sends_nothing_to_an_address_that_is_no_dump_server():
    heard = asyncio.get_running_loop().create_future()

    async def greet(reader, writer):
        with contextlib.closing(writer):
            writer.write(b"220 another service is ready\r\n")
            heard.set_result(await reader.read())

    async with await asyncio.start_server(greet, "127.0.0.1") as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        assert await fetch_trace(address, "0" * 64) is None
        assert await heard == b""
