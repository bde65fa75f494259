"""A layer that costs next to nothing, and the processes of a service on it."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import psutil

from moe_cluster import Client, serve

TOP_K = 2


@contextmanager
def tiny_model(hidden: int, top_k: int = TOP_K) -> Iterator[str]:
    """A folder for `--load-format dummy`."""
    config = {"model_type": "olmoe", "dtype": "bfloat16", "hidden_size": hidden, "intermediate_size": 64}
    config |= {"num_hidden_layers": 1, "num_experts": 8, "num_experts_per_tok": top_k, "norm_topk_prob": False}
    with tempfile.TemporaryDirectory(prefix="moe-tiny-") as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"hidden_act": "silu"}))
        yield folder


@contextmanager
def service(model: str, **settings: Any) -> Iterator[str]:
    """Yields its address."""
    with serve(model, port=0, dashboard=False, **settings) as running:
        yield running.address


@contextmanager
def tiny_service(hidden: int, **settings: Any) -> Iterator[str]:
    with tiny_model(hidden) as model, service(model, load_format="dummy", **settings) as address:
        yield address


def rows(tokens: int, hidden: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((tokens, hidden), np.float32).astype(ml_dtypes.bfloat16)


def processes(address: str) -> tuple[psutil.Process, psutil.Process]:
    """The front-end and the first host of a service that this process has started."""
    with Client(address) as client:
        host = psutil.Process(client.status()["replicas"][0]["hosts"][0]["pid"])
    return next(parent for parent in host.parents() if parent.ppid() == psutil.Process().pid), host


def resident_mib(process: psutil.Process) -> float:
    return float(process.memory_info().rss / 2**20)
