"""Adapters for inference engines. Each is imported when it is first named, and needs its engine installed."""

import importlib
from typing import Any

from moe_cluster.errors import needs_extra


def __getattr__(name: str) -> Any:
    if name not in ("transformers", "torchax", "vllm"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra(name):
        return importlib.import_module(f"{__name__}.{name}")
