"""Measures GPU messages between two hosts beside NCCL over sockets, and puts through a window.

Two processes pose as the hosts, with TCP on loopback between them. On one GPU they are time-sliced,
which slows NCCL's kernels. So NCCL 2.30 or newer also runs with both ranks in one process, which is
kept to its sockets. The window's ranks share a process for the same reason.
"""

import argparse
import concurrent.futures
import contextlib
import statistics
import sys
import time
import traceback
import uuid
from ctypes import c_size_t, c_void_p
from typing import NamedTuple
from unittest import mock

from gpu_hosts import (
    OURS,
    TIMEOUT_SECONDS,
    Team,
    connect_nccl,
    installed_nccl,
    processes,
    spread,
    tuned,
    version_of,
)
from gpu_hosts_worker import Products, gpu_of
from gpu_nccl import switch_peer_access_off
from gpu_peers import controller

import elastic_comm as ec

SIZES = {"256 MiB": 256 << 20, "4 MiB": 4 << 20, "1 KiB": 1 << 10}
TARGET_SIZE, PRODUCT_SHARE_MIN = "256 MiB", 0.8
_UINT8 = 1


def for_messages(threads, sockets, channels, chunk_mib):
    """A channel's buffer holds eight chunks."""
    settings = {"NCHANNELS_PER_NET_PEER": channels, "MIN_P2P_NCHANNELS": channels}
    # NCCL takes the first between hosts, and one of the others within a process.
    chunks = {f"P2P_{link}_CHUNKSIZE": chunk_mib << 20 for link in ("NET", "PCI", "NVL")}
    return tuned(threads, sockets, 8 * chunk_mib, channels) | settings | chunks


# By threads, sockets for each, channels, and MiB in a chunk.
NCCL_SETTINGS = {
    "default": {},
    "8x1,1,4M": for_messages(8, 1, 1, 4),
    "4x1,2,4M": for_messages(4, 1, 2, 4),
    "1x1,8,1M": for_messages(1, 1, 8, 1),
    "1x1,8,4M": for_messages(1, 1, 8, 4),
}
USUAL_SETTINGS = {
    "processes": ["default", "4x1,2,4M", "1x1,8,4M"],
    "streams": ["8x1,1,4M", "4x1,2,4M", "1x1,8,1M"],
}


class Order(NamedTuple):
    nbytes: int
    both_ways: bool = False
    calls: int = 1
    products: int = 0
    products_on: int = 0  # The rank.


@contextlib.contextmanager
def ours(ranks, host, job):
    (rank,) = ranks
    settings = {**job, "host": host, "local_rank": rank, "transports": "cuda,shm,tcp"}

    def exchange(sends, receives, streams):
        with comm.batch():
            for x in sends.values():
                comm.send(x, 1 - rank)
            for y in receives.values():
                comm.recv(y, 1 - rank)

    with (
        mock.patch("elastic_comm.host.links.memory_domain", lambda: host),
        ec.init(device=gpu_of(rank), config=settings) as comm,
    ):
        yield exchange


@contextlib.contextmanager
def nccl(ranks, host, path, settings, mailbox):
    if len(ranks) > 1:
        settings = settings | {"MULTI_RANK_GPU_ENABLE": 1, "SHM_DISABLE": 1}
        switch_peer_access_off(path)
    call, comms = connect_nccl(ranks, host, path, settings, 2, mailbox)

    def exchange(sends, receives, streams):
        call("GroupStart")
        for name, arrays in (("Send", sends), ("Recv", receives)):
            for rank, x in arrays.items():
                data = c_void_p(x.data.ptr), c_size_t(x.nbytes), _UINT8
                call(name, *data, 1 - rank, comms[rank], c_void_p(streams[rank].ptr))
        call("GroupEnd")

    yield exchange


def serve(orders, library, ranks, size, *arguments):
    """Answers each order with the seconds of a message, and those of a product."""
    import cupy
    import numpy as np

    def run(order):
        words = slice(order.nbytes // 4)
        sends = {rank: sent[rank][words] for rank in ranks if order.both_ways or rank == 0}
        receives = {rank: got[rank][words] for rank in ranks if order.both_ways or rank == 1}
        start = time.perf_counter()
        for _ in range(order.calls):
            exchange(sends, receives, streams)
            for stream in streams.values():
                stream.record(cupy.cuda.Event(block=order.nbytes > 16 << 20)).synchronize()
        return (time.perf_counter() - start) / max(order.calls, 1), receives

    try:
        streams, sent, got = {}, {}, {}
        for rank in ranks:
            cupy.cuda.Device(gpu_of(rank)).use()
            streams[rank] = cupy.cuda.Stream(non_blocking=True)
            sent[rank] = cupy.asarray(np.arange(max(SIZES.values()) // 4, dtype=np.int32) + rank)
            got[rank] = cupy.empty_like(sent[rank])
        with library(ranks, *arguments) as exchange, streams[ranks[-1]]:
            for order in iter(orders.recv, None):
                products = Products(order.products * (order.products_on in ranks))
                for y in got.values():
                    y.data.memset(0xFF, order.nbytes)
                    y.device.synchronize()
                run(Order(4, both_ways=True))  # So that all start together.
                products.start()
                seconds, receives = run(order)
                product_seconds = products.seconds()
                for rank, y in receives.items() if order.calls else ():
                    for first in (0, y.size // 2, max(y.size - (1 << 16), 0)):
                        part = y[first : first + (1 << 16)].get()
                        assert (part == np.arange(part.size) + first + 1 - rank).all(), "wrong data"
                orders.send((seconds, product_seconds))
    except Exception:
        orders.send(RuntimeError(traceback.format_exc()))


def start_teams(address, options):
    job = {"controller": address, "job": uuid.uuid4().hex, "size": 2, "metrics_port": "off"}
    apart, together = [([0], "a"), ([1], "b")], [([0, 1], "a")]
    teams = {OURS: Team(ours, 2, apart, job, serve=serve)}
    for kind, places, names in (
        ("processes", apart, options.processes),
        ("streams", together, options.streams if options.nccl else ()),
    ):
        for name in names:
            arguments = options.nccl or installed_nccl(), NCCL_SETTINGS[name], processes.Queue()
            teams[f"NCCL {name}, {kind}"] = Team(nccl, 2, places, *arguments, serve=serve)
    return teams


def slowest(team, order):
    team.order(order)
    return tuple(map(max, zip(*team.answers(), strict=True)))


def compare(teams, label, both_ways, rounds):
    """Returns our time, and the best of NCCL's."""
    order = Order(SIZES[label], both_ways, 1 if label == TARGET_SIZE else 10)
    times = {name: [] for name in teams}
    for _ in range(rounds + 1):
        for name, team in teams.items():
            times[name].append(slowest(team, order)[0])
    print(f"\n{label}, {'both ways' if both_ways else 'one way'}")
    for name, (_warm_up, *values) in times.items():
        print(f"  {name:<28}{spread(values, 1e3)}", flush=True)
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    own = medians.pop(OURS)
    return own, min(medians.values(), default=0)


def beside_products(team, rank, seconds):
    """The products end before the messages do, so that none of them runs alone."""
    alone = Order(SIZES[TARGET_SIZE], calls=0, products=20, products_on=rank)
    slowest(team, alone)
    shares, times = [], []
    for _ in range(3):
        usual = slowest(team, alone)[1]
        message, product = slowest(team, alone._replace(calls=6, products=int(4 * seconds / usual)))
        shares.append(usual / product)
        times.append(message)
    print(
        f"A product at the {('sender', 'receiver')[rank]} keeps {spread(shares, 100)}%, "
        f"and the message takes {spread(times, 1e3)}",
        flush=True,
    )
    return statistics.median(shares)


def put_and_signal(comm, rounds):
    """Rank 0 puts and signals, and rank 1 answers with a signal. Returns the seconds, by size."""
    import cupy

    cupy.cuda.Device(gpu_of(comm.rank)).use()
    with comm, cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.ones(max(SIZES.values()), cupy.uint8)
        window, times = comm.window(x.size, cupy.uint8), {label: [] for label in SIZES}
        for label, nbytes in SIZES.items():
            calls = 1 if label == TARGET_SIZE else 20
            for _ in range(rounds + 1):
                comm.barrier()
                start = time.perf_counter()
                for _ in range(calls):
                    if comm.rank == 0:
                        window.put(x[:nbytes], 1)
                        window.signal(1)
                    window.wait_signal(1 - comm.rank)
                    if comm.rank == 1:
                        window.signal(0)
                stream.synchronize()
                times[label].append((time.perf_counter() - start) / calls)
        comm.barrier()
        assert comm.rank == 0 or window.array[-(1 << 20) :].get().all(), "wrong data"
    return times


def serve_window(orders, library, ranks, size, host):
    try:
        config = {"transports": "cuda,tcp", "metrics_port": "off"}
        comms = ec.init_all(map(gpu_of, ranks), TIMEOUT_SECONDS, config)
        orders.send(None)
        with concurrent.futures.ThreadPoolExecutor(size) as threads:
            times, _ = threads.map(put_and_signal, comms, [orders.recv()] * size)
        orders.send(times)
    except Exception:
        orders.send(RuntimeError(traceback.format_exc()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", help="a libnccl of 2.30 or newer, for ranks that share a GPU")
    for kind, names in USUAL_SETTINGS.items():
        parser.add_argument(f"--{kind}", nargs="*", choices=NCCL_SETTINGS, default=names)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    processes.set_forkserver_preload(["cupy", "elastic_comm.api.bootstrap"])
    version = version_of(options.nccl or installed_nccl())
    print(f"Times in ms: median (lowest-highest). NCCL is {version}.", flush=True)
    with controller() as address, contextlib.ExitStack() as cleanup:
        teams = start_teams(address, options)
        windows = Team(None, 2, [([0, 1], "")], serve=serve_window)
        for team in (*teams.values(), windows):
            cleanup.callback(team.end)
        for team in teams.values():
            team.order(Order(4))
        for team in (teams[OURS], windows):
            team.answers()
        for name in [name for name in teams if name != OURS]:
            try:
                teams[name].answers()
            except RuntimeError as problem:
                print(f"{name} is left out: {str(problem).strip().splitlines()[-1]}")
                teams.pop(name).end()
        own, best = compare(teams, TARGET_SIZE, False, options.rounds)
        share = min(beside_products(teams[OURS], rank, own) for rank in range(2))
        for label in SIZES:
            compare(teams, label, True, options.rounds)
        windows.order(options.rounds)
        print("\nA put with a signal, and a signal back")
        for label, (_warm_up, *values) in windows.answers()[0].items():
            print(f"  {label:<28}{spread(values, 1e3)}")
    if own > best or share < PRODUCT_SHARE_MIN:
        sys.exit("\nA target was missed")


if __name__ == "__main__":
    main()
