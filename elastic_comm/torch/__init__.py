"""PyTorch: the `"elastic"` backend, and elastic training.

Its parts are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

_MODULES = {"Elastic": "elastic"}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
