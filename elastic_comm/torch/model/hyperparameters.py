"""Says which of a script's hyperparameters give way to those of a checkpoint or of the job."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from elastic_comm.state.entries import shortened

log = logging.getLogger("elastic_comm")

# Where a scheduler stands, as opposed to how it was set up.
_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "base_lrs"}
_PARAMETERS = {"params", "param_names"}


def hyperparameters(entries: Mapping[str, Any]) -> dict[str, str]:
    """Of the optimizers and schedulers among them."""
    found = {}
    for label, entry in entries.items():
        if isinstance(entry, torch.optim.Optimizer):
            for index, group in enumerate(entry.param_groups):
                for name, value in _options(group).items():
                    found[f"{name} of {label}'s group {index}"] = _shown(value)
        elif isinstance(entry, torch.optim.lr_scheduler.LRScheduler):
            for name, value in entry.state_dict().items():
                if name[0] != "_" and name not in _PROGRESS:
                    found[f"{name} of {label}"] = _shown(value)
    return found


def _options(group: dict[str, Any]) -> dict[str, Any]:
    """Without what a scheduler moves."""
    options = {name: value for name, value in group.items() if name not in _PARAMETERS}
    if "initial_lr" in options:
        options["lr"] = options.pop("initial_lr")
    if "max_momentum" in options:
        options.pop("momentum", None)
        options.pop("betas", None)
    return options


def _shown(value: Any) -> str:
    return repr(value.tolist() if isinstance(value, torch.Tensor) else value)


def report_overridden(own: dict[str, str], entries: Mapping[str, Any], source: str) -> None:
    """`own` is what `hyperparameters` gave before the state was loaded from `source`."""
    changes = [
        f"{name} is {value}, not {own[name]}"
        for name, value in hyperparameters(entries).items()
        if own.get(name, value) != value
    ]
    if changes:
        log.warning("%s overrides this script: %s", source, shortened(changes, "; "))
