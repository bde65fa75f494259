"""llama.cpp's kernels as a peer. `make peers` builds them."""

import ctypes
import functools
import time
from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np
import torch

from benchmarks.layer.peers import PEERS_FOLDER, plain_weights
from benchmarks.timing import Seconds
from moe_cluster.planning.layout import usable_cores


@functools.cache
def _library() -> ctypes.CDLL:
    if not (file := PEERS_FOLDER / "ggml_layer.so").exists():
        raise SystemExit("ggml has not been built: run `make peers`")
    library = ctypes.CDLL(str(file))
    library.new_layer.restype, library.compute.restype = c_void_p, ctypes.POINTER(ctypes.c_float)
    library.start(usable_cores())
    return library


class Ggml:
    """Blocks in one of ggml's types. It is false if they were to be repacked, and ggml does not do that here."""

    def __init__(self, blocks: Sequence[Any], top_k: int, type: str, repack: bool) -> None:
        self._layers = []
        for weights in map(plain_weights, blocks):
            arrays = [t.float().contiguous() for t in (weights["router"], *weights["w13"].chunk(2, 1), weights["w2"])]
            sizes, addresses = (
                np.array([*weights["w2"].shape, top_k], np.int32),
                (c_void_p(t.data_ptr()) for t in arrays),
            )
            self._layers.append(c_void_p(_library().new_layer(type.encode(), repack, sizes.ctypes, *addresses)))

    def __bool__(self) -> bool:
        return all(self._layers)

    def __call__(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        self._prepare(layer, x)
        return torch.tensor(np.ctypeslib.as_array(_library().compute(self._layers[layer]), x.shape))

    def time(self, layer: int, x: torch.Tensor) -> Seconds:
        self._prepare(layer, x)
        compute, started = _library().compute, time.perf_counter()
        compute(self._layers[layer])
        return Seconds(time.perf_counter() - started)

    def _prepare(self, layer: int, x: torch.Tensor) -> None:
        rows = x.float()
        _library().prepare(self._layers[layer], c_void_p(rows.data_ptr()), len(rows))
