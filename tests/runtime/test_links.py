"""Faults of connections, where every process is healthy."""

import asyncio
import json
import logging
import socket

import pytest
from support.integer_training import finish, reach, train
from support.relay import Relay
from support.workers import hear, tell, until

import elastic_comm as ec
from elastic_comm.host import handshake, links
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.runtime.agent import Agent


def train_behind_relay():
    """Peers dial this worker's data port through a relay in the test."""
    real_listen = links.Links.listen

    def listen(self, address, member):
        real_listen(self, address, member)
        tell(member.tcp_address)
        member.tcp_address = hear()

    links.Links.listen = listen
    with ec.init() as comm:
        return train(comm)


@pytest.fixture
def relayed(wary_job):
    """Two workers, with their one link going through the relay."""
    first = wary_job.start(train_behind_relay, init=False, size=2, transports="tcp")
    with Relay(first.hear()) as relay:
        first.tell(relay.address)
        workers = [first, wary_job.start(train, size=2, transports="tcp")]
        reach(first, 2)
        yield relay, workers


def record(controller, job):
    return controller.status(job.name).record


@pytest.mark.parametrize("fault", ["reset", "data muted", "side muted", "paused"])
def test_a_link_that_breaks_once_removes_nobody(wary_job, wary_controller, relayed, fault):
    relay, workers = relayed
    {
        "reset": relay.reset,
        "data muted": lambda: relay.mute(0),
        "side muted": lambda: relay.mute(1),
        "paused": relay.pause,
    }[fault]()
    until(lambda: record(wary_controller, wary_job).generation > 1)
    relay.resume()
    reach(workers[0], 2)
    for outcome in finish(workers):
        assert outcome.size == 2 and not any(change.lost for change in outcome.changes)


def adopt_generation_2_as_the_first_dial_ends():
    """In one turn of the control thread's loop, as happens where that thread waited for a core."""
    real_dial, real_on_view, held = links.Links._dial, Agent.on_view, asyncio.Queue()

    def on_view(self, view):
        if view.record.generation == 2:
            held.put_nowait((self, view))
        else:
            real_on_view(self, view)

    async def dial(self, peer):
        await real_dial(self, peer)
        agent, view = await held.get()
        links.Links._dial, Agent.on_view = real_dial, real_on_view
        asyncio.get_running_loop().call_soon(agent.on_view, view)

    links.Links._dial, Agent.on_view = dial, on_view
    with ec.init() as comm:
        return train(comm)


def test_a_link_that_breaks_before_its_dial_has_ended_is_dialled_again(job):
    settings = {"init": False, "size": 2, "transports": "tcp"}
    first = job.start(train_behind_relay, **settings)
    with Relay(first.hear()) as relay:
        first.tell(relay.address)
        workers = [first, job.start(adopt_generation_2_as_the_first_dial_ends, **settings)]
        reach(first, 2)
        relay.reset()
        until(lambda: len(relay.connections) > 2, "a new connection")
        reach(first, 2)
        assert all(outcome.size == 2 and outcome.generation > 1 for outcome in finish(workers))


def test_a_link_that_stays_broken_costs_one_end(wary_job, wary_controller, relayed):
    relay, workers = relayed
    relay.pause()
    reach(workers[0], 1)
    with pytest.raises(ec.Evicted, match="link"):
        workers[1].result()
    assert [d.reason for d in record(wary_controller, wary_job).departures] == [
        pb.Departure.UNREACHABLE
    ]
    finish(workers[:1])


def test_a_control_connection_that_is_reset_comes_back(job, controller):
    def is_back():
        states = [member.state for member in controller.status(job.name).members]
        return len(relay.connections) > before and states == [pb.MemberStatus.ACTIVE] * 2

    with Relay(controller.address) as relay:
        workers = [job.start(train, size=2), job.start(train, size=2, controller=relay.address)]
        reach(workers[0], 2)
        before = len(relay.connections)
        relay.reset()
        until(is_back, "a new connection")
        assert [outcome.generation for outcome in finish(workers)] == [1, 1]


def test_each_half_is_cut_from_the_controller_in_turn(wary_job, wary_controller):
    with Relay(wary_controller.address) as left, Relay(wary_controller.address) as right:
        halves = [
            [wary_job.start(train, size=4, controller=relay.address) for _ in range(2)]
            for relay in (left, right)
        ]
        reach(halves[0][0], 4)
        for relay, others in ((left, halves[1]), (right, halves[0])):
            relay.pause()
            reach(others[0], 2)
            relay.resume()
            reach(others[0], 4)
        outcomes = finish(halves[0] + halves[1])
    assert {index for outcome in outcomes for index in outcome.applied} == set(
        range(outcomes[0].steps)
    )


def test_stray_connections_to_a_data_port_harm_nothing(job, controller):
    workers = job.start_all(2, train, transports="tcp")
    reach(workers[0], 2)
    host, port = record(controller, job).members[0].tcp_address.split(":")
    stale = {"kind": "data", "run": "earlier", "generation": 1, "from": "a", "to": "b", "pair": "c"}
    for message in (b"", b"GET / HTTP/1.1\r\n\r\n", b"[]", b"{}", json.dumps(stale).encode()):
        with socket.create_connection((host, port), timeout=10) as stray:
            if message:
                stray.sendall(message.ljust(handshake.MESSAGE_BYTES))
                assert b"error" in stray.recv(handshake.MESSAGE_BYTES)
    assert [outcome.generation for outcome in finish(workers)] == [1, 1]


def fall_back():
    def refuse(name):
        raise handshake.Refused("not here")

    warnings = []
    handshake.Connection.to_unix = refuse
    logging.getLogger("elastic_comm").addFilter(lambda entry: warnings.append(entry.getMessage()))
    with ec.init() as comm:
        return train(comm, 3).steps, warnings


def test_where_memory_cannot_be_shared_tcp_takes_over_and_says_why(job):
    _, (steps, warnings) = job.run(2, fall_back, init=False)
    assert steps == 3
    assert len(warnings) == 1 and "using TCP" in warnings[0] and "not here" in warnings[0]


def test_ipv6(job):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    workers = [job.start(train, 3, size=2, transports="tcp", address=a) for a in ("::1", None)]
    assert finish(workers, stop=False)[1].steps == 3
