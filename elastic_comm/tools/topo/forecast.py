"""Shows predictions, always labelled as such."""

from collections.abc import Sequence
from typing import Any

from elastic_comm.core.calls import Collective
from elastic_comm.tools.bench.report import size_text
from elastic_comm.tools.topo.cluster import Cluster
from elastic_comm.tools.topo.matrix import columns, counted
from elastic_comm.tools.topo.prediction import Prediction, route_of

CAVEAT = """\
Predicted by a model, not measured. It assumes a free core for each rank and a network that never
congests, and has never been checked on NVLink or on an RDMA card. `elastic-comm bench` measures."""


def as_data(
    cluster: Cluster, collective: Collective, predictions: Sequence[Prediction]
) -> dict[str, Any]:
    network = cluster.network if cluster.hosts > 1 else None
    return {
        "collective": collective.name.lower(),
        "gpus": cluster.size,
        "hosts": cluster.hosts,
        "network": network and network._asdict() | {"nics": [nic.name for nic in network.nics]},
        "calls": [
            {
                "bytes": each.nbytes,
                "path": each.path,
                "algorithm": each.algorithm,
                "predicted_seconds": each.seconds,
                "refused": each.note or None,
            }
            for each in predictions
        ],
    }


def as_text(
    cluster: Cluster, collective: Collective, predictions: Sequence[Prediction], on_gpu: bool
) -> str:
    lines = [
        f"PREDICTION: {collective.name.lower()} among {cluster.size:,} ranks "
        f"on {counted(cluster.hosts, 'host')} like {cluster.machine.host}"
    ]
    if cluster.hosts > 1:
        transport, nics, gbits, _ = cluster.network
        over = counted(len(nics), "rail")
        if transport == "tcp":
            over = f"{nics[0].name} (if that is the workers' interface)"
        lines.append(f"Between hosts: {transport} over {over}, {gbits:g} Gbit/s a host.")
    if reason := route_of(cluster, collective, on_gpu=on_gpu).why_through_host:
        lines.append(f"GPU arrays are copied to the host and back, since {reason}.")
    rows = [
        (size_text(each.nbytes), each.path, each.algorithm, *_figures(each)) for each in predictions
    ]
    table = columns([("Size", "Path", "Algorithm", "Predicted time", "Predicted algbw"), *rows])
    notes = [f"Refused: {each.note}." for each in predictions if each.note][:1]
    return "\n\n".join(["\n".join(lines), table, "\n".join([*notes, CAVEAT])])


def _figures(prediction: Prediction) -> tuple[str, str]:
    if prediction.seconds is None:
        return "refused" if prediction.note else "-", "-"
    return _time_text(
        prediction.seconds
    ), f"{_rounded(prediction.nbytes / prediction.seconds / 1e9)} GB/s"


def _time_text(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{_rounded(seconds * scale)} {unit}"


def _rounded(value: float) -> str:
    """To two digits, since more would claim what the model does not know."""
    return f"{float(f'{value:.2g}'):g}"
