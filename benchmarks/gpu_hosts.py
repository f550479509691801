"""Measures GPU all-reduce between two hosts, beside NCCL over sockets.

Processes of this machine pose as the hosts, with TCP on loopback between them. Rank r takes GPU r
modulo the number of GPUs. NCCL reads its settings once, so each set of them has its own processes.
"""

import argparse
import contextlib
import ctypes
import functools
import importlib.util
import multiprocessing
import os
import statistics
import sys
import time
import traceback
import uuid
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from unittest import mock

from gpu_peers import controller

import elastic_comm as ec

SIZES = {"1 MiB": 1 << 20, "256 MiB": 256 << 20, "1 KiB": 1 << 10, "16 MiB": 16 << 20}
TARGET_SIZES = ("1 MiB", "256 MiB")
TIMEOUT_SECONDS = 30
OURS = "elastic-comm"
_FLOAT32, _SUM = 7, 0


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
def ours(ranks, host, job):
    (rank,) = ranks
    settings = {**job, "host": host, "local_rank": rank, "transports": "cuda,shm,tcp"}
    with (
        mock.patch("elastic_comm.host.links.memory_domain", lambda: host),
        ec.init(device=gpu_of(rank), config=settings) as comm,
    ):
        yield lambda inputs, outputs, streams: comm.all_reduce(inputs[0], out=outputs[0])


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

    def all_reduce(inputs, outputs, streams):
        call("GroupStart")
        for comm, x, out, stream in zip(comms, inputs, outputs, streams, strict=True):
            arrays = c_void_p(x.data.ptr), c_void_p(out.data.ptr), c_size_t(x.size)
            call("AllReduce", *arrays, _FLOAT32, _SUM, comm, c_void_p(stream.ptr))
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
    yield all_reduce


def gpu_of(rank):
    import cupy

    return rank % cupy.cuda.runtime.getDeviceCount()


def serve(orders, library, ranks, size, *arguments):
    """For each size that it is sent, answers the time of a call and the wait for its stream."""
    import cupy
    import numpy as np

    ramp = np.arange(1 << 18, dtype=np.float32) % 1021
    expected = size * ramp + sum(range(size))

    def on_gpu(rank, nbytes):
        with cupy.cuda.Device(gpu_of(rank)):
            x = cupy.empty(nbytes // 4, np.float32)
            for start in range(0, x.size, ramp.size):
                x[start : start + ramp.size].set(ramp[: x.size] + rank)
            return x, cupy.empty_like(x)

    @functools.cache
    def arrays(nbytes):
        return tuple(zip(*(on_gpu(rank, nbytes) for rank in ranks), strict=True))

    def run(nbytes, calls):
        inputs, outputs = arrays(nbytes)
        start = time.perf_counter()
        for _ in range(calls):
            all_reduce(inputs, outputs, streams)
            # Long calls need every core, so that wait sleeps.
            for stream in streams:
                stream.record(cupy.cuda.Event(block=nbytes > 16 << 20)).synchronize()
        return (time.perf_counter() - start) / calls

    try:
        streams = []
        for rank in ranks:
            cupy.cuda.Device(gpu_of(rank)).use()
            streams.append(cupy.cuda.Stream(non_blocking=True))
        with library(ranks, *arguments) as all_reduce, streams[-1]:
            for nbytes in iter(orders.recv, None):
                outputs = arrays(nbytes)[1]
                for out in outputs:
                    out.data.memset(0, out.nbytes)
                    out.device.synchronize()
                run(4, 1)  # So that all start together.
                seconds = run(nbytes, 1 if nbytes > 16 << 20 else 5)
                for out in outputs:
                    for end in (out[: ramp.size], out[-ramp.size :]):
                        assert np.array_equal(end.get(), expected[: end.size]), "wrong sums"
                orders.send(seconds)
    except Exception:
        orders.send(RuntimeError(traceback.format_exc()))


class Team:
    """The processes of one library with one set of settings."""

    def __init__(self, library, size, places, *arguments):
        self._members, self._arguments = [], arguments
        for ranks, host in places:
            orders, theirs = processes.Pipe()
            work = theirs, library, ranks, size, host, *arguments
            self._members.append((processes.Process(target=serve, args=work, daemon=True), orders))
            self._members[-1][0].start()

    def order(self, nbytes):
        for _, orders in self._members:
            orders.send(nbytes)

    def seconds(self):
        """On the slowest rank."""
        answers = []
        for _, orders in self._members:
            if not orders.poll(TIMEOUT_SECONDS):
                raise RuntimeError("it hangs")
            if isinstance(answer := orders.recv(), Exception):
                raise answer
            answers.append(answer)
        return max(answers)

    def end(self):
        for process, _ in self._members:
            process.kill()


def compare(per_host, address, path, options):
    size, hosts = 2 * per_host, {"a": range(per_host), "b": range(per_host, 2 * per_host)}
    job = {"controller": address, "job": uuid.uuid4().hex, "size": size, "metrics_port": "off"}
    singly = [([rank], host) for host, ranks in hosts.items() for rank in ranks]
    teams = {OURS: Team(ours, size, singly, job)}
    for name in options.settings:
        together = [(list(ranks), host) for host, ranks in hosts.items()]
        teams[f"NCCL {name}"] = Team(
            nccl, size, together, path, NCCL_SETTINGS[name], size, processes.Queue()
        )
    try:
        for team in teams.values():
            team.order(4)
        print(f"\n{per_host} + {per_host} ranks, with NCCL {version_of(path)}", flush=True)
        for team in teams.values():
            team.seconds()
        ahead = [measure(teams, label, options.rounds) for label in options.sizes]
        return all(ahead)
    finally:
        for team in teams.values():
            team.end()


def measure(teams, label, rounds):
    times = {name: [] for name in teams}
    for _ in range(rounds + 1):
        for name, team in teams.items():
            team.order(SIZES[label])
            times[name].append(team.seconds() * 1e3)
    medians = {}
    for name, (_warm_up, *values) in times.items():
        medians[name] = statistics.median(values)
        spread = f"({min(values):.2f}-{max(values):.2f})"
        print(f"{label:<9}{name:<20}{medians[name]:8.2f} {spread}")
    own = medians.pop(OURS)
    ratio = min(medians.values(), default=own) / own
    print(f"{label:<9}the best of NCCL takes {ratio:.2f} times as long", flush=True)
    return ratio >= 1 or label not in TARGET_SIZES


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
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=TARGET_SIZES)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    processes.set_forkserver_preload(["cupy", "elastic_comm.api.bootstrap"])
    print("Out-of-place fp32 all-reduce in ms: median (lowest-highest)")
    with controller() as address:
        ahead = [
            compare(n, address, (n > 1 and options.nccl) or installed_nccl(), options)
            for n in options.ranks
        ]
    sys.exit(None if all(ahead) else "\nNCCL was faster at a size that has a target")


if __name__ == "__main__":
    main()
