"""Measures GPU collectives between two hosts, beside NCCL over sockets.

Processes of this machine pose as the hosts, with TCP on loopback between them. Rank r takes GPU r
modulo the number of GPUs. NCCL reads its settings once, so each set of them has its own processes.

Processes that share a GPU take turns on it, which ranks on their own GPUs would not. So this
library also runs with all ranks as threads of one process, marked "threads".

"No wire" stands in for a card that is never the limit: every credit and announcement travels, and
the GPU does all its work, but no payload moves from outbox to inbox. Its results are garbage.
"""

import argparse
import contextlib
import ctypes
import importlib.util
import itertools
import math
import multiprocessing
import os
import statistics
import sys
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from unittest import mock

from gpu_hosts_worker import Order, Ranks, Timing, copy_engine_rate, gpu_of
from gpu_peers import controller

import elastic_comm as ec
from elastic_comm.cuda.internode import collectives
from elastic_comm.cuda.internode.schedule import Kind
from elastic_comm.host.links import Links

SIZES = {"1 MiB": 1 << 20, "256 MiB": 256 << 20, "1 KiB": 1 << 10, "16 MiB": 16 << 20}
TARGET_SIZE = "256 MiB"
COLLECTIVES = ("all_reduce", "all_gather", "all_to_all")
# Speed over the best of NCCL, by collective and ranks on each host.
TARGETS = {("all_reduce", 1): 2, ("all_reduce", 2): 1.5, ("all_to_all", 1): 1, ("all_to_all", 2): 1}
SHARE_TARGET = 0.8  # Of the copy engines' rate, and of a matrix product's speed alone.
TIMEOUT_SECONDS = 30
OURS, NO_WIRE, THREADS = "elastic-comm", "no wire", ", threads"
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


@contextlib.contextmanager
def ours(ranks, hosts, job):
    """`hosts` has a letter for each of the job's ranks. Those of one process have a thread each."""

    def listen(links, address, member):
        real(links, address, member)
        member.memory_domain = member.host

    def join(rank):
        settings = {**job, "host": hosts[rank], "local_rank": rank, "transports": "cuda,shm,tcp"}
        return stack.enter_context(ec.init(device=gpu_of(rank), config=settings))

    def collective(name, inputs, outputs, streams):
        def call(comm, x, out, stream):
            with x.device, stream:
                getattr(comm, name)(x, out=out)

        list((threads.map if len(ranks) > 1 else map)(call, comms, inputs, outputs, streams))

    real = Links.listen
    with (
        mock.patch.object(Links, "listen", listen),
        ThreadPoolExecutor(len(ranks)) as threads,
        contextlib.ExitStack() as stack,
    ):
        comms = list(threads.map(join, ranks))
        assert [comm.rank for comm in comms] == list(ranks)
        yield collective


@contextlib.contextmanager
def without_wire(ranks, hosts, job):
    def emptied(transfer):
        is_put = transfer.kind in (Kind.PUT, Kind.RECEIVE)
        return transfer._replace(extent=transfer.extent._replace(left=0)) if is_put else transfer

    def schedule(*arguments):
        built = real(*arguments)
        return built._replace(transfers=tuple(map(emptied, built.transfers)))

    real = collectives.schedule
    with mock.patch.object(collectives, "schedule", schedule), ours(ranks, hosts, job) as call:
        yield call


@contextlib.contextmanager
def nccl(ranks, host, path, settings, size, mailbox):
    """A host's ranks share a process, so that on one GPU their kernels run side by side."""
    import cupy

    settings = settings | {"HOSTID": host, "SOCKET_IFNAME": "lo", "NET": "Socket"}
    if len({gpu_of(rank) for rank in ranks}) < len(ranks):
        settings |= {"MULTI_RANK_GPU_ENABLE": 1, "MAX_CTAS": 128 // len(ranks)}
    os.environ.update({f"NCCL_{name}": str(value) for name, value in settings.items()})
    library = ctypes.CDLL(str(path))
    library.ncclGetErrorString.restype = ctypes.c_char_p

    def call(name, *arguments):
        if status := getattr(library, f"nccl{name}")(*arguments):
            raise RuntimeError(f"nccl{name}: {library.ncclGetErrorString(status).decode()}")

    def collective(name, inputs, outputs, streams):
        call("GroupStart")
        for comm, x, out, stream in zip(comms, inputs, outputs, streams, strict=True):
            count = c_size_t(x.size // size if name == "all_to_all" else x.size)
            arrays = c_void_p(x.data.ptr), c_void_p(out.data.ptr), count, _FLOAT32
            reduction = [_SUM] * (name == "all_reduce")
            call(_NCCL_NAMES[name], *arrays, *reduction, comm, c_void_p(stream.ptr))
        call("GroupEnd")

    if 0 in ranks:
        call("GetUniqueId", byref(name := UniqueId()))
        mailbox.put(bytes(name))
    else:
        name = UniqueId.from_buffer_copy(mailbox.get(timeout=TIMEOUT_SECONDS))
    comms = [c_void_p() for _ in ranks]
    call("GroupStart")
    for comm, rank in zip(comms, ranks, strict=True):
        cupy.cuda.Device(gpu_of(rank)).use()
        call("CommInitRank", byref(comm), size, name, rank)
    call("GroupEnd")
    yield collective


def serve(orders, library, ranks, size, *arguments):
    """Answers each order with its timing."""
    if len(ranks) == size:  # One rank's waits must not share a hardware queue with another's work.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    try:
        own = Ranks(ranks, size)
        with library(ranks, *arguments) as call, own.streams[-1]:
            for order in iter(orders.recv, None):
                orders.send(own.run(call, order, library is not without_wire))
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
    job = {"controller": address, "size": size, "metrics_port": "off"}
    letters, teams = "a" * per_host + "b" * per_host, {}
    singly, as_threads = [([rank], letters) for rank in range(size)], [(range(size), letters)]
    for suffix, places in (("", singly), (THREADS, as_threads)):
        for name, library in ((OURS, ours), (NO_WIRE, without_wire)):
            teams[name + suffix] = Team(library, size, places, job | {"job": uuid.uuid4().hex})
    for name in options.settings:
        together = [(list(ranks), host) for host, ranks in hosts.items()]
        teams[f"NCCL {name}"] = Team(
            nccl, size, together, path, NCCL_SETTINGS[name], size, processes.Queue()
        )
    for team in teams.values():
        team.order(Order("all_reduce", 4))
    return teams


def compare(per_host, teams, rate, options):
    """Returns the targets that were missed."""
    missed = []
    for collective, label in itertools.product(options.collectives, options.sizes):
        order = Order(collective, SIZES[label], 2 if SIZES[label] > 16 << 20 else 5)
        timings = {name: [] for name in teams}
        for _ in range(options.rounds + 1):
            for name, team in teams.items():
                timings[name].append(team.timing(order))
        medians, what = {}, f"{collective}, {label}"
        for name, (_warm_up, *values) in timings.items():
            seconds, cores, _ = zip(*values, strict=True)
            medians[name] = statistics.median(seconds)
            figures = f"{spread(seconds, 1e3)} ms, {statistics.median(cores):.1f} cores"
            print(f"{what:<21}{name:<23}{figures}")
        best = min((each for name, each in medians.items() if "NCCL" in name), default=math.inf)
        # The bytes that leave both hosts, over the GPUs that they pass.
        crossing = {"all_reduce": 2, "all_gather": 1, "all_to_all": per_host}[collective]
        floor = crossing * SIZES[label] / min(rate[1], 2 * per_host) / rate[0]
        for suffix in ("", THREADS) if label == TARGET_SIZE else ():
            ratio, share = best / medians[OURS + suffix], floor / medians[NO_WIRE + suffix]
            print(
                f"{collective + suffix:<21}{ratio:.2f} times NCCL; no wire: {share:.0%} of the rate"
            )
            if ratio < TARGETS.get((collective, per_host), 0):
                missed.append(f"{collective} over TCP{suffix}")
            if share < SHARE_TARGET and collective != "all_to_all":
                missed.append(f"{collective} with no wire{suffix}")
            team, seconds = teams[OURS + suffix], medians[OURS + suffix]
            if options.beside and beside_products(team, order, seconds) < SHARE_TARGET:
                missed.append(f"a product beside {collective}{suffix}")
    return [f"{each} for {per_host} + {per_host}" for each in missed]


def beside_products(team, order, seconds):
    """The products end before the calls do, so that none of them runs alone."""
    alone = order._replace(calls=0, products=10)
    team.timing(alone)
    shares, times = [], []
    for _ in range(3):
        usual = team.timing(alone).product_seconds
        timing = team.timing(order._replace(calls=3, products=int(3 * seconds / usual)))
        shares.append(usual / timing.product_seconds)
        times.append(timing.seconds)
    print(f"{'':<21}a product keeps {spread(shares, 100)}%; the calls take {spread(times, 1e3)} ms")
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
