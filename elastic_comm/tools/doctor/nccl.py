"""Checks of NCCL, where it is among the transports."""

import contextlib
import os

from elastic_comm.config import Config
from elastic_comm.core.gpu_probe import require_gpu
from elastic_comm.cuda.nccl import library
from elastic_comm.errors import ConfigError
from elastic_comm.tools.doctor.findings import Finding, or_ok, problem, warning

_OTHERWISE = "Or take nccl out of ELASTIC_COMM_TRANSPORTS."
# The project's settings, and the variables that tell NCCL the same.
_COUNTERPARTS = {
    "interface": "NCCL_SOCKET_IFNAME",
    "ib_hca": "NCCL_IB_HCA",
    "ib_gid_index": "NCCL_IB_GID_INDEX",
}


def loaded_version(config: Config) -> dict[str, str]:
    """It need not be that of any package."""
    if "nccl" in config.transports:
        with contextlib.suppress(ConfigError):
            return {"libnccl": library.version_name(library.load(config.nccl_library).version)}
    return {}


def check_nccl(config: Config) -> list[Finding]:
    if "nccl" not in config.transports:
        return []
    try:
        nccl = library.require(config.nccl_library)
    except ConfigError as error:
        cause, _, remedy = str(error).partition("; ")
        remedy = remedy or "correct ELASTIC_COMM_NCCL_LIBRARY"
        return [problem("nccl", cause, f"{remedy[0].upper()}{remedy[1:]}. {_OTHERWISE}")]
    findings = [
        warning(
            "nccl",
            f"{setting} is set, which NCCL does not read, but {variable} is not",
            f"Set {variable}, which serves for both.",
        )
        for setting, variable in _COUNTERPARTS.items()
        if getattr(config, setting) is not None and not os.environ.get(variable)
    ]
    try:
        require_gpu()
    except ConfigError as error:
        findings.append(problem("nccl", f"{nccl} loads, but {error}", f"Fix that. {_OTHERWISE}"))
    lacks = [name for name in ("Shrink", "Grow") if not nccl.has(f"Comm{name}")]
    extent = (
        f"cannot {' or '.join(lacks).lower()}, and so starts anew"
        if lacks
        else "can shrink and grow"
    )
    return or_ok(findings, "nccl", f"{nccl} {extent}")
