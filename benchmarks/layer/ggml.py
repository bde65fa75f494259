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


def _floats(*tensors: torch.Tensor) -> list[Any]:
    return [tensor.float().contiguous().numpy().ctypes for tensor in tensors]


class Ggml:
    """Blocks in one of ggml's types. It is false if their shape does not fit it, or ggml cannot repack it."""

    def __init__(self, blocks: Sequence[Any], top_k: int, type: str, repack: bool) -> None:
        self._layers = []
        for weights in map(plain_weights, blocks):
            has_biases = "b2" in weights  # gpt-oss, whose gate and up interleave
            inward = (weights["w13"][:, ::2], weights["w13"][:, 1::2]) if has_biases else weights["w13"].chunk(2, 1)
            sizes = np.array([*weights["w2"].shape, top_k], np.int32)
            matrices = _floats(weights["router"], *inward, weights["w2"])
            layer = c_void_p(_library().new_layer(type.encode(), repack, sizes.ctypes, *matrices))
            if layer and has_biases:
                biases = weights["router_bias"], weights["b13"][:, ::2], weights["b13"][:, 1::2], weights["b2"]
                _library().add_biases(layer, *_floats(*biases))
            self._layers.append(layer)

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
