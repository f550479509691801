"""Checks of this process: its versions, and settings that were meant for debugging."""

import importlib.metadata
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from elastic_comm.config import HOST_TRANSPORTS, Config
from elastic_comm.tools.doctor.findings import Finding, listed, or_ok, problem, warning
from elastic_comm.version import __version__

# Each has builds under several names, which overwrite each other's files.
_CUPY_BUILDS = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_NCCL_BUILDS = ("nvidia-nccl-cu11", "nvidia-nccl-cu12", "nvidia-nccl-cu13")
_PACKAGES = ("numpy", "torch", "cuda-bindings", *_CUPY_BUILDS, *_NCCL_BUILDS)

_NOT_ZERO = r"0*[1-9]\d*"
# A variable, the values that turn it on, and what that costs.
_DEBUGGING = (
    ("CUDA_LAUNCH_BLOCKING", _NOT_ZERO, "makes the host wait for each kernel"),
    ("CUDA_CACHE_DISABLE", _NOT_ZERO, "compiles PTX anew in every process"),
    ("CUDA_DEVICE_WAITS_ON_EXCEPTION", _NOT_ZERO, "makes a faulty worker hang, and not end"),
    ("CUDA_ENABLE_COREDUMP_ON_EXCEPTION", _NOT_ZERO, "makes a faulty worker dump its GPU's memory"),
    ("CUPY_CUDA_COMPILE_WITH_DEBUG", _NOT_ZERO, "compiles kernels without optimisation"),
    ("PYTORCH_NO_CUDA_MEMORY_CACHING", _NOT_ZERO, "makes each freed tensor wait for the GPU"),
    ("TORCH_DISTRIBUTED_DEBUG", "detail", "adds a check among all ranks to each collective"),
    ("NCCL_DEBUG", "trace", "makes NCCL log each call"),
    ("NCCL_P2P_DISABLE", _NOT_ZERO, "keeps NCCL off NVLink"),
    ("NCCL_SHM_DISABLE", _NOT_ZERO, "keeps NCCL off shared memory"),
    ("NCCL_IB_DISABLE", _NOT_ZERO, "keeps NCCL off RDMA"),
    ("GRPC_TRACE", ".+", "makes gRPC trace its work"),
    ("PYTHONASYNCIODEBUG", ".+", "slows the control thread, and so each recovery"),
    ("PYTHONDEVMODE", ".+", "slows each allocation and the control thread"),
    ("PYTHONTRACEMALLOC", _NOT_ZERO, "slows each allocation"),
    ("PYTHONMALLOC", ".*debug", "slows each allocation"),
)


def installed_versions() -> dict[str, str]:
    found = {"elastic-comm": __version__, "Python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def check_versions(versions: Mapping[str, str]) -> list[Finding]:
    clashes = (
        problem(
            "versions",
            f"{listed(present)} are installed together, and overwrite each other's files",
            f"pip uninstall {' '.join(present)}, and install only the one for this host's CUDA.",
        )
        for builds in (_CUPY_BUILDS, _NCCL_BUILDS)
        if len(present := [build for build in builds if build in versions]) > 1
    )
    return or_ok(clashes, "versions", ", ".join(map(" ".join, versions.items())))


def compare_versions(by_rank: Sequence[tuple[str, Mapping[str, str]]]) -> Iterator[Finding]:
    """Takes each rank's host and versions. Those of elastic-comm never differ: `init` refuses."""
    for name in dict.fromkeys(name for _, versions in by_rank for name in versions):
        hosts: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for host, versions in by_rank:
            hosts[versions.get(name, "none")][host] = None
        if len(hosts) > 1:
            which = "; ".join(f"{version} on {listed(names)}" for version, names in hosts.items())
            yield warning(
                "versions",
                f"ranks differ in {name}: {which}",
                "Use one image or environment on all hosts. With mixed versions, a result can "
                "depend on which rank computed it.",
            )


def check_debugging(config: Config) -> list[Finding]:
    return or_ok(_debugging(config), "debugging", "no debugging setting is on")


def _debugging(config: Config) -> Iterator[Finding]:
    for variable, on, cost in _DEBUGGING:
        if re.fullmatch(on, value := os.environ.get(variable, ""), re.IGNORECASE):
            yield warning("debugging", f"{variable}={value} {cost}", f"unset {variable}")
    for setting in ("algo", "cuda_wait"):
        if (value := getattr(config, setting)) != "auto":
            yield warning(
                "debugging",
                f"{setting} is forced to {value}, also where another would be faster",
                _remove(setting),
            )
    usual = HOST_TRANSPORTS if "nccl" in config.transports else Config.transports
    if missing := [name for name in usual if name not in config.transports]:
        yield warning(
            "debugging", f"transports leaves out {listed(missing)}", _remove("transports")
        )


def _remove(setting: str) -> str:
    return f"unset ELASTIC_COMM_{setting.upper()}, or take {setting} out of the settings file."
