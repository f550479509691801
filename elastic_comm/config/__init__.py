"""Settings: arguments first, then `ELASTIC_COMM_*` variables, then a TOML file, then defaults."""

import contextlib
import dataclasses
import difflib
import numbers
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from elastic_comm.config import parsers
from elastic_comm.config.limits import MEMBERS_MAX, SECONDS_MAX
from elastic_comm.config.tuning import Table
from elastic_comm.config.tuning import parse as parse_tuning
from elastic_comm.errors import ConfigError

PREFIX = "ELASTIC_COMM_"
FILE_VARIABLE = PREFIX + "CONFIG"
DEFAULT_CONTROLLER = "127.0.0.1:7450"
HOST_TRANSPORTS = ("shm", "rdma", "tcp")
TRANSPORTS = ("cuda", *HOST_TRANSPORTS)  # Those in use by default.
ALGORITHMS = ("auto", "one_shot", "two_shot", "ring", "tree", "halving_doubling", "hierarchical")
CUDA_WAITS = ("auto", "kernel", "stream")
CUDA_PROTOCOLS = ("auto", "packets", "one_shot", "two_shot", "ring", "copy_engine")
FILE_BYTES_MAX = 1 << 20

# Kubernetes describes each Service to every pod in such variables. For a Service whose name starts
# with elastic-comm, they start with our prefix.
_SERVICE_LINK = re.compile(
    r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"
)


def check_timeout(timeout: Any, *, allow_zero: bool = False) -> float:
    """For the `timeout` argument of a call."""
    # An abstract class takes a microsecond to check, so the usual type comes first.
    if isinstance(timeout, bool) or not isinstance(timeout, (float, numbers.Real)):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    seconds = float(timeout)
    if not (seconds > 0 or (allow_zero and seconds == 0)):
        raise ValueError(f"timeout must be above 0, not {timeout}")
    return min(seconds, SECONDS_MAX)


def _transports(value: Any) -> tuple[str, ...]:
    known = (*TRANSPORTS, "nccl")
    chosen = {parsers.one_of(known)(item) for item in parsers.items(value)}
    if chosen.isdisjoint(HOST_TRANSPORTS):
        if "nccl" not in chosen:
            raise ValueError("expected rdma, shm or tcp among them, since votes travel on the host")
        chosen.update(HOST_TRANSPORTS)
    return tuple(name for name in known if name in chosen)


def _by(parse: Callable[[Any], Any]) -> dict[str, Any]:
    return {"parse": parse}


_COUNT = _by(parsers.integer(1, MEMBERS_MAX))
_NAME = _by(parsers.name)
_PATH = _by(parsers.path)
_PORT = _by(parsers.integer(0, 65535))
_SECONDS = _by(parsers.number("a number of seconds", 0, SECONDS_MAX))
_SWITCH = _by(parsers.switch)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Every setting. The variable for `min_size` is `ELASTIC_COMM_MIN_SIZE`, and so on."""

    controller: str | None = field(default=None, metadata=_by(parsers.addresses))
    job: str = field(default="default", metadata=_NAME)
    size: int | None = field(default=None, metadata=_COUNT)
    min_size: int | None = field(default=None, metadata=_COUNT)
    max_size: int | None = field(default=None, metadata=_COUNT)
    host_size: int | None = field(default=None, metadata=_COUNT)
    max_host_failures: int = field(default=5, metadata=_by(parsers.integer(0, 1000)))
    timeout: float = field(default=600.0, metadata=_SECONDS)
    connect_timeout: float = field(default=5.0, metadata=_SECONDS)
    heartbeat_timeout: float = field(default=2.0, metadata=_SECONDS)
    progress_timeout: float = field(default=600.0, metadata=_SECONDS)
    max_discards: int = field(default=10, metadata=_COUNT)
    straggler_threshold: float = field(default=1.1, metadata=_by(parsers.number("a ratio", 1, 100)))
    swap_stragglers_after: float | None = field(default=None, metadata=_SECONDS)
    transports: tuple[str, ...] = field(default=TRANSPORTS, metadata=_by(_transports))
    algo: str = field(default="auto", metadata=_by(parsers.one_of(ALGORITHMS)))
    cuda_wait: str = field(default="auto", metadata=_by(parsers.one_of(CUDA_WAITS)))
    cuda_protocol: str = field(default="auto", metadata=_by(parsers.one_of(CUDA_PROTOCOLS)))
    cuda_blocks: int | None = field(default=None, metadata=_by(parsers.integer(1, 128)))
    cuda_peer_access: bool = field(default=True, metadata=_SWITCH)
    tuning: tuple[Table, ...] = field(default=(), repr=False, metadata=_by(parse_tuning))
    nccl_library: str | None = field(default=None, metadata=_PATH)
    nccl_register: bool = field(default=False, metadata=_SWITCH)
    address: str | None = field(default=None, metadata=_NAME)
    interface: str | None = field(default=None, metadata=_by(parsers.name_filter(ports=False)))
    port_range: tuple[int, int] | None = field(default=None, metadata=_by(parsers.port_range))
    tcp_streams: int | None = field(default=None, metadata=_by(parsers.integer(1, 16)))
    ib_hca: str | None = field(default=None, metadata=_by(parsers.name_filter(ports=True)))
    ib_gid_index: int | None = field(default=None, metadata=_by(parsers.integer(0, 255)))
    ib_service_level: int = field(default=0, metadata=_by(parsers.integer(0, 15)))
    ib_traffic_class: int = field(default=0, metadata=_by(parsers.integer(0, 255)))
    ib_timeout: int = field(default=16, metadata=_by(parsers.integer(0, 31)))
    ib_pkey_index: int = field(default=0, metadata=_by(parsers.integer(0, 65535)))
    ib_relaxed_ordering: bool = field(default=True, metadata=_SWITCH)
    gpudirect: str = field(default="auto", metadata=_by(parsers.one_of(("auto", "require", "off"))))
    host: str | None = field(default=None, metadata=_NAME)
    metrics_port: int | str = field(default=0, metadata=_by(parsers.port_or_off))
    leave_on_sigterm: bool | None = field(default=None, metadata=_SWITCH)
    snapshots: bool = field(default=True, metadata=_SWITCH)
    gradient_guard: bool = field(default=True, metadata=_SWITCH)
    recompute_share: float | None = field(
        default=None, metadata=_by(parsers.number("a share", 0, 1))
    )
    even_shares: bool = field(default=True, metadata=_SWITCH)
    rehearsal: bool = field(default=True, metadata=_SWITCH)
    gpu_health: bool = field(default=True, metadata=_SWITCH)
    log_format: str = field(default="text", metadata=_by(parsers.one_of(("text", "json"))))
    log_dir: str | None = field(default=None, metadata=_PATH)
    local_rank: int | None = field(default=None, metadata=_by(parsers.integer(0, MEMBERS_MAX)))
    run_id: str | None = field(default=None, metadata=_NAME)
    launch_id: str | None = field(default=None, metadata=_NAME)
    script_id: str | None = field(default=None, metadata=_NAME)

    # No message shows a setting without `repr`: it is a secret, or may be given one by mistake.
    token: str | None = field(default=None, repr=False, metadata=_by(parsers.token))
    token_file: str | None = field(default=None, repr=False, metadata=_PATH)
    tls: bool | None = field(default=None, metadata=_SWITCH)
    tls_ca: str | None = field(default=None, metadata=_PATH)
    tls_cert: str | None = field(default=None, metadata=_PATH)
    tls_key: str | None = field(default=None, repr=False, metadata=_PATH)
    tls_server_name: str | None = field(default=None, metadata=_NAME)

    # Only a controller reads these.
    listen: str = field(default=DEFAULT_CONTROLLER, metadata=_by(parsers.listen_address))
    advertise: str | None = field(default=None, metadata=_by(parsers.host_or_address))
    lease: int = field(default=2, metadata=_by(parsers.integer(1, 3600)))
    retention: float = field(default=86400.0, metadata=_by(parsers.number("seconds", 0, 1e9)))
    connection_rate: int = field(default=1000, metadata=_COUNT)
    insecure: bool = field(default=False, metadata=_SWITCH)
    etcd: tuple[str, ...] = field(default=(), repr=False, metadata=_by(parsers.urls))
    etcd_ca: str | None = field(default=None, metadata=_PATH)
    etcd_cert: str | None = field(default=None, metadata=_PATH)
    etcd_key: str | None = field(default=None, repr=False, metadata=_PATH)
    etcd_user: str | None = field(default=None, metadata=_NAME)
    etcd_password_file: str | None = field(default=None, repr=False, metadata=_PATH)
    data_dir: str | None = field(default=None, metadata=_PATH)
    controller_metrics_port: int | None = field(default=None, metadata=_PORT)
    health_port: int | None = field(default=None, metadata=_PORT)

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            value = getattr(self, setting.name)
            if value is not None or setting.default is not None:
                object.__setattr__(self, setting.name, _parse(setting.name, value, setting.name))
        for lower, upper in (("min_size", "size"), ("size", "max_size"), ("min_size", "max_size")):
            low, high = getattr(self, lower), getattr(self, upper)
            if low is not None and high is not None and low > high:
                raise ConfigError(f"{lower} ({low}) is above {upper} ({high})")
        for name in ("size", "max_size"):
            if (count := getattr(self, name)) and self.host_size and count % self.host_size:
                raise ConfigError(
                    f"{name} ({count}) is no multiple of host_size ({self.host_size})"
                )
        if self.token and self.token_file:
            raise ConfigError("token and token_file are both set; give only one")

    @classmethod
    def load(cls, config: "ConfigSource | None" = None, **arguments: Any) -> Self:
        """`arguments` that are not None override `config`, then the environment, then the file.

        Of a `Config`, the fields that differ from their defaults count. A path names the file.
        """
        path = os.environ.get(FILE_VARIABLE, "").strip()
        if isinstance(config, str | os.PathLike):
            path, config = os.fspath(config), None
        elif isinstance(config, Config):
            config = {
                name: getattr(config, name)
                for name, setting in _SETTINGS.items()
                if getattr(config, name) != setting.default
            }
        elif config is not None and not isinstance(config, Mapping):
            kind = type(config).__name__
            raise TypeError(f"config must be a Config, a mapping or a path, not {kind}")
        values = _from_nccl()
        for layer in (_from_file(path) if path else {}, _from_environment(), config, arguments):
            _override(values, layer or {})
        return cls(**values)


ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]

_SETTINGS = {setting.name: setting for setting in dataclasses.fields(Config)}
# Two ways to say one thing: whichever comes from the higher place counts.
_ALTERNATIVES = (("token", "token_file"), ("etcd", "data_dir"))


def _override(values: dict[str, Any], layer: Mapping[str, Any]) -> None:
    for name in layer:
        if name not in _SETTINGS:
            raise ConfigError(_unknown(str(name), _SETTINGS))
    given = {name: value for name, value in layer.items() if value is not None}
    for names in _ALTERNATIVES:
        if any(name in given for name in names):
            for name in names:
                values.pop(name, None)
    values.update(given)


def _parse(name: str, value: Any, shown_as: str) -> Any:
    setting = _SETTINGS[name]
    try:
        return setting.metadata["parse"](value)
    except (TypeError, ValueError) as problem:
        shown = f"{shown_as}={value!r}" if setting.repr else shown_as
        raise ConfigError(f"{shown} is not valid: {problem}") from None


def _unknown(name: str, known: Iterable[str], prefix: str = "") -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    hint = f"; did you mean {prefix}{nearest[0]}?" if nearest else ""
    return f"{prefix}{name} is not a setting{hint}"


def _from_nccl() -> dict[str, Any]:
    """Sites set these for all jobs. As in NCCL, -1 and what is no number stand for the default."""
    values = {}
    for name, variable in (
        ("ib_service_level", "NCCL_IB_SL"),
        ("ib_traffic_class", "NCCL_IB_TC"),
        ("ib_timeout", "NCCL_IB_TIMEOUT"),
        ("ib_pkey_index", "NCCL_IB_PKEY"),
        ("ib_relaxed_ordering", "NCCL_IB_PCI_RELAXED_ORDERING"),
    ):
        with contextlib.suppress(ValueError, ConfigError):
            number = int(os.environ.get(variable, ""), 0)
            if name == "ib_timeout" and number > 31:
                number = 0  # Both mean for ever.
            values[name] = _parse(name, number, variable)
    return values


def _from_environment() -> dict[str, Any]:
    names = {name.upper(): name for name in _SETTINGS}
    values = {}
    for variable, text in os.environ.items():
        ours = variable.startswith(PREFIX) and not _SERVICE_LINK.match(f"{variable}={text}")
        if not ours or variable == FILE_VARIABLE or not text.strip():
            continue
        key = variable.removeprefix(PREFIX)
        if key not in names:
            raise ConfigError(_unknown(key, [*names, "CONFIG"], PREFIX))
        values[names[key]] = _parse(names[key], text.strip(), variable)
    return values


def read_text(path: str, what: str, *, secret: bool = False) -> str:
    """A small file in UTF-8, with or without a byte order mark, and with any line ends."""
    advice = "is not UTF-8; save it as that"
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(FILE_BYTES_MAX + 1)
    except OSError as problem:
        # What names no file may be the secret itself, given in place of its path.
        name = "(whose name is not shown)" if secret and not os.path.lexists(path) else path
        raise ConfigError(f"cannot read the {what} {name}: {problem.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"the {what} {path} {advice}") from None
    if len(text) > FILE_BYTES_MAX:
        raise ConfigError(f"the {what} {path} is larger than {FILE_BYTES_MAX >> 20} MiB")
    if "\0" in text:  # UTF-16 without its mark decodes, into nonsense.
        raise ConfigError(f"the {what} {path} {advice}")
    return text


def setting_named(key: str) -> str:
    """A file may spell a setting as in a flag or a variable, too."""
    return key.upper().removeprefix(PREFIX).lower().replace("-", "_")


def _from_file(path: str) -> dict[str, Any]:
    return parse_file(read_text(path, "settings file"), path)


def parse_file(text: str, path: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    try:
        for key, value in tomllib.loads(text).items():
            name = setting_named(key)
            if isinstance(value, dict) and name != "tuning":
                raise ConfigError(f"settings stand at the top of the file, not under [{key}]")
            if name not in _SETTINGS:
                raise ConfigError(_unknown(name, _SETTINGS))
            if name in values:
                raise ConfigError(f"{name} is set twice")
            values[name] = None if value == "" else _parse(name, value, key)
            if values[name] and _SETTINGS[name].metadata["parse"] is parsers.path:
                values[name] = str(Path(path).absolute().parent / values[name])
    except (tomllib.TOMLDecodeError, ConfigError) as problem:
        raise ConfigError(f"{path}: {problem}") from None
    return values
