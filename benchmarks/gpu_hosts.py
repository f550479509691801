"""Measures GPU collectives between two hosts, beside NCCL over sockets.

Processes of this machine pose as the hosts, with TCP on loopback between them. Rank r takes GPU r
modulo the number of GPUs. NCCL reads its settings once, so each set of them has its own processes.

Two further sides leave something out, so their results are garbage:

- "No wire" stands in for a card that is never the limit. Every credit and announcement travels, and
  the GPU does all its work, but no payload moves from outbox to inbox.
- "Own GPU" also leaves out the copies and sums of all ranks but the first. That rank then takes no
  turns with other processes, as if each had a GPU.
"""

import argparse
import contextlib
import ctypes
import functools
import importlib.util
import itertools
import math
import multiprocessing
import os
import statistics
import sys
import traceback
import uuid
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from unittest import mock

from gpu_hosts_worker import Order, Ranks, Timing, copy_engine_rate, gpu_of
from gpu_peers import controller

import elastic_comm as ec
from elastic_comm.cuda.internode import collectives
from elastic_comm.cuda.internode.schedule import Kind

SIZES = {"1 MiB": 1 << 20, "256 MiB": 256 << 20, "1 KiB": 1 << 10, "16 MiB": 16 << 20}
TARGET_SIZE = "256 MiB"
COLLECTIVES = ("all_reduce", "all_gather", "all_to_all")
# Speed over the best of NCCL, by collective and ranks on each host.
TARGETS = {("all_reduce", 1): 2, ("all_reduce", 2): 1.5, ("all_to_all", 1): 1, ("all_to_all", 2): 1}
SHARE_TARGET = 0.8  # Of the copy engines' rate, and of a matrix product's speed alone.
TIMEOUT_SECONDS = 30
OURS, NO_WIRE, OWN_GPU = "elastic-comm", "no wire", "own GPU"
_FLOAT32, _SUM = 7, 0
_NCCL_NAMES = {"all_reduce": "AllReduce", "all_gather": "AllGather", "all_to_all": "AlltoAll"}


def tuned(threads, sockets, buffer_mib=4, channels=None):
    settings = {
        "SOCKET_NTHREADS": threads,
        "NSOCKS_PERTHREAD": sockets,
        "BUFFSIZE": buffer_mib << 20,
    }
    return settings | ({"MIN_NCHANNELS": channels, "MAX_NCHANNELS": channels} if channels else {})


# By threads, sockets for each, MiB of buffer and channels.
NCCL_SETTINGS = {
    "default": {},
    "4x1,32M": tuned(4, 1, 32),
    "1x1,16M,4": tuned(1, 1, 16, 4),
    "1x1,16M,8": tuned(1, 1, 16, 8),
    "2x2,32M,4": tuned(2, 2, 32, 4),
}
# NCCL's own choice, and the fastest two of those on an H200.
USUAL_SETTINGS = ("default", "1x1,16M,8", "2x2,32M,4")

processes = multiprocessing.get_context("forkserver")


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 128),)


def without_wire(layout, *call, real=collectives.schedule):
    def emptied(transfer):
        is_put = transfer.kind in (Kind.PUT, Kind.RECEIVE)
        return transfer._replace(extent=transfer.extent._replace(left=0)) if is_put else transfer

    built = real(layout, *call)
    return built._replace(transfers=tuple(map(emptied, built.transfers)))


def with_own_gpu(layout, signature, lengths, mode):
    built = without_wire(layout, signature, lengths, mode._replace(is_time_sliced=False))
    transfers = tuple(transfer._replace(after=()) for transfer in built.transfers)
    return built._replace(steps=(), transfers=transfers) if layout.rank else built


SCHEDULES = {OURS: collectives.schedule, NO_WIRE: without_wire, OWN_GPU: with_own_gpu}


@contextlib.contextmanager
def ours(ranks, host, job):
    """A communicator for each side, since that keeps its schedules."""

    def collective(side, name, inputs, outputs, streams):
        collectives.schedule = SCHEDULES[side]
        getattr(comms[side], name)(inputs[0], out=outputs[0])

    (rank,), comms = ranks, {}
    settings = {**job, "host": host, "local_rank": rank, "transports": "cuda,shm,tcp"}
    with (
        mock.patch("elastic_comm.host.links.memory_domain", lambda: host),
        contextlib.ExitStack() as stack,
    ):
        for index, side in enumerate(SCHEDULES):
            config = settings | {"job": f"{job['job']}-{index}"}
            comms[side] = stack.enter_context(ec.init(device=gpu_of(rank), config=config))
        yield collective


def connect_nccl(ranks, host, path, settings, size, mailbox):
    """Over sockets. Returns a function that calls NCCL, and those ranks' communicators."""
    import cupy

    settings = settings | {"HOSTID": host, "SOCKET_IFNAME": "lo", "NET": "Socket"}
    os.environ.update({f"NCCL_{name}": str(value) for name, value in settings.items()})
    library = ctypes.CDLL(str(path))
    library.ncclGetErrorString.restype = ctypes.c_char_p

    def call(name, *arguments):
        if status := getattr(library, f"nccl{name}")(*arguments):
            raise RuntimeError(f"nccl{name}: {library.ncclGetErrorString(status).decode()}")

    if 0 in ranks:
        call("GetUniqueId", byref(name := UniqueId()))
        mailbox.put(bytes(name))
    else:
        name = UniqueId.from_buffer_copy(mailbox.get(timeout=TIMEOUT_SECONDS))
    comms = {rank: c_void_p() for rank in ranks}
    call("GroupStart")
    for rank, comm in comms.items():
        cupy.cuda.Device(gpu_of(rank)).use()
        call("CommInitRank", byref(comm), size, name, rank)
    call("GroupEnd")
    return call, comms


@contextlib.contextmanager
def nccl(ranks, host, path, settings, size, mailbox):
    """A host's ranks share a process, so that on one GPU their kernels run side by side."""
    if len({gpu_of(rank) for rank in ranks}) < len(ranks):
        settings = settings | {"MULTI_RANK_GPU_ENABLE": 1, "MAX_CTAS": 128 // len(ranks)}
    call, comms = connect_nccl(ranks, host, path, settings, size, mailbox)

    def collective(name, inputs, outputs, streams):
        call("GroupStart")
        for comm, x, out, stream in zip(comms.values(), inputs, outputs, streams, strict=True):
            count = c_size_t(x.size // size if name == "all_to_all" else x.size)
            arrays = c_void_p(x.data.ptr), c_void_p(out.data.ptr), count, _FLOAT32
            reduction = [_SUM] * (name == "all_reduce")
            call(_NCCL_NAMES[name], *arrays, *reduction, comm, c_void_p(stream.ptr))
        call("GroupEnd")

    yield collective


def serve(orders, library, ranks, size, *arguments):
    """Answers each order with its timing."""
    try:
        own = Ranks(ranks, size)
        with library(ranks, *arguments) as call, own.streams[-1]:
            for order in iter(orders.recv, None):
                side = functools.partial(call, order.side) if library is ours else call
                orders.send(own.run(side, order, order.side not in (NO_WIRE, OWN_GPU)))
    except Exception:
        orders.send(RuntimeError(traceback.format_exc()))


class Team:
    """The processes of one library with one set of settings."""

    def __init__(self, library, size, places, *arguments, serve=serve):
        self._members, self._arguments = [], arguments
        for ranks, host in places:
            orders, theirs = processes.Pipe()
            work = theirs, library, ranks, size, host, *arguments
            self._members.append((processes.Process(target=serve, args=work, daemon=True), orders))
            self._members[-1][0].start()

    def order(self, order):
        for _, orders in self._members:
            orders.send(order)

    def answers(self):
        answers = []
        for _, orders in self._members:
            if not orders.poll(TIMEOUT_SECONDS):
                raise RuntimeError("it hangs")
            if isinstance(answer := orders.recv(), Exception):
                raise answer
            answers.append(answer)
        return answers

    def timing(self, order):
        """The largest figures of its ranks."""
        self.order(order)
        return Timing(*map(max, zip(*self.answers(), strict=True)))

    def end(self):
        for process, _ in self._members:
            process.kill()


def start_teams(per_host, address, path, options):
    size, hosts = 2 * per_host, {"a": range(per_host), "b": range(per_host, 2 * per_host)}
    job = {"controller": address, "job": uuid.uuid4().hex, "size": size, "metrics_port": "off"}
    singly = [([rank], host) for host, ranks in hosts.items() for rank in ranks]
    teams = dict.fromkeys(SCHEDULES, Team(ours, size, singly, job))
    for name in options.settings:
        together = [(list(ranks), host) for host, ranks in hosts.items()]
        teams[f"NCCL {name}"] = Team(
            nccl, size, together, path, NCCL_SETTINGS[name], size, processes.Queue()
        )
    for name, team in teams.items():
        team.order(Order("all_reduce", 4, side=name))
    return teams


def compare(per_host, teams, rate, options):
    """Returns the targets that were missed."""
    missed = []
    for collective, label in itertools.product(options.collectives, options.sizes):
        order = Order(collective, SIZES[label], 3 if SIZES[label] > 16 << 20 else 5)
        timings = {name: [] for name in teams}
        for _ in range(options.rounds + 1):
            for name, team in teams.items():
                timings[name].append(team.timing(order._replace(side=name)))
        medians, what = {}, f"{collective}, {label}"
        for name, (_warm_up, *values) in timings.items():
            seconds, cores, _ = zip(*values, strict=True)
            medians[name] = statistics.median(seconds)
            figures = f"{spread(seconds, 1e3)} ms, {statistics.median(cores):.1f} cores"
            print(f"{what:<21}{name:<17}{figures}")
        if label == TARGET_SIZE:
            missed += judge(per_host, teams, order, medians, rate, options.beside)
    return [f"{each} for {per_host} + {per_host}" for each in missed]


def judge(per_host, teams, order, medians, rate, has_products):
    collective, size, (bytes_per_second, gpus) = order.collective, 2 * per_host, rate
    best = min((each for name, each in medians.items() if "NCCL" in name), default=math.inf)
    figures = {"speed over NCCL": (best / medians[OURS], TARGETS.get((collective, per_host), 0))}
    # The bytes that each rank must send, and receive.
    crossing = (
        order.nbytes * {"all_reduce": 2, "all_gather": 1, "all_to_all": per_host}[collective] / size
    )
    target = SHARE_TARGET * (collective != "all_to_all")
    for side, ranks in ((NO_WIRE, size / min(gpus, size)), (OWN_GPU, 1)):
        share = ranks * crossing / bytes_per_second / medians[side]
        figures[f"share of the copy engines' rate, {side}"] = share, target
    for side in (OURS, OWN_GPU) if has_products else ():
        share = beside_products(teams[side], order._replace(side=side), medians[side])
        figures[f"a product's speed, {side}"] = share, SHARE_TARGET
    print(*(f"{'':<21}{name}: {value:.2f}" for name, (value, _) in figures.items()), sep="\n")
    return [f"{collective}'s {name}" for name, (value, least) in figures.items() if value < least]


def beside_products(team, order, seconds):
    """The products end before the calls do, so that none of them runs alone."""
    alone = order._replace(calls=0, products=5)
    team.timing(alone)
    shares, times = [], []
    for _ in range(3):
        usual = team.timing(alone).product_seconds
        timing = team.timing(order._replace(calls=3, products=int(3 * seconds / usual)))
        shares.append(usual / timing.product_seconds)
        times.append(timing.seconds)
    kept, taken = spread(shares, 100), spread(times, 1e3)
    print(f"{'':<21}{order.side}: a product keeps {kept}%, and the calls take {taken} ms")
    return statistics.median(shares)


def spread(values, scale):
    low, median, high = (scale * f(values) for f in (min, statistics.median, max))
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def version_of(path):
    code = ctypes.c_int()
    ctypes.CDLL(str(path)).ncclGetVersion(byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def installed_nccl():
    """The one that PyTorch comes with."""
    with contextlib.suppress(ModuleNotFoundError):
        if found := importlib.util.find_spec("nvidia.nccl"):
            return Path(found.submodule_search_locations[0], "lib", "libnccl.so.2")
    return "libnccl.so.2"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2], help="on each host")
    parser.add_argument("--nccl", help="a libnccl of 2.30 or newer, for ranks that share a GPU")
    parser.add_argument("--settings", nargs="*", choices=NCCL_SETTINGS, default=USUAL_SETTINGS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["1 MiB", TARGET_SIZE])
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--beside",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="times a matrix product beside the calls",
    )
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    processes.set_forkserver_preload(["cupy", "elastic_comm.api.bootstrap"])
    path, missed = options.nccl or installed_nccl(), []
    print(f"Out-of-place fp32 collectives, with NCCL {version_of(path)}: median (lowest-highest)")
    orders, theirs = processes.Pipe()
    processes.Process(target=copy_engine_rate, args=(theirs,), daemon=True).start()
    with controller() as address, contextlib.ExitStack() as stack:
        # All start at once, since that takes longer than the timings do.
        all_teams = {n: start_teams(n, address, path, options) for n in options.ranks}
        everybody = [team for teams in all_teams.values() for team in teams.values()]
        for team in everybody:
            stack.callback(team.end)
        for team in everybody:
            team.answers()
        orders.send(None)
        rate = orders.recv()
        print(f"The copy engines move {rate[0] / 1e9:.1f} GB/s each way")
        for per_host, teams in all_teams.items():
            print(f"\n{per_host} + {per_host} ranks")
            missed += compare(per_host, teams, rate, options)
    sys.exit(f"\nMissed: {'; '.join(missed)}" if missed else None)


if __name__ == "__main__":
    main()
