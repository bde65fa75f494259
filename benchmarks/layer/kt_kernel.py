"""KTransformers' 4-bit kernels behind a pipe. `peers.KTransformers` starts this. Its routing is not timed."""

import os
import pickle
import runpy
import sys
import time
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

# In its own order of preference.
CLASSES = {
    "mxfp4": ("AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE"),
    "int4": ("AMXInt4_KGroup_MOE", "AVX2RawInt4_MOE"),
}
MOST_TOKENS, GROUP = 1024, 32


def load(kt: Any, pool: Any, element: str, weights: dict[str, Any], top_k: int) -> Any:
    experts, hidden = weights["router"].shape
    weights["on_gpu"] = np.zeros(experts, bool)
    config = kt.moe.MOEConfig(experts, top_k, hidden, len(weights["up"][0][0]), weights["on_gpu"].ctypes.data)
    config.pool, config.max_len = pool.backend_, MOST_TOKENS
    for name in ("gate", "up", "down"):
        setattr(config, f"{name}_projs", [[values.ctypes.data for values, _ in weights[name]]])
        setattr(config, f"{name}_scales", [[scales.ctypes.data for _, scales in weights[name]]])
    config.quant_config.bits, config.quant_config.group_size, config.quant_config.zero_point = 4, GROUP, False
    layer = next(getattr(kt.moe, name) for name in CLASSES[element] if hasattr(kt.moe, name))(config)
    slots = np.arange(experts, dtype=np.int64)
    pool.submit(layer.load_weights_task(slots.ctypes.data))
    pool.sync()
    return layer


def main(folder: str, element: str, top_k: int) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # It prints.
    kt, _ = runpy.run_path(f"{folder}/kt_kernel/_cpu_detect.py")["initialize"]()
    pool, every = kt.CPUInfer(len(os.sched_getaffinity(0))), pickle.load(sys.stdin.buffer)
    layers = [load(kt, pool, element, weights, top_k) for weights in every]
    reply: Any = "ready"
    with suppress(EOFError):
        while True:
            pickle.dump(reply, replies)
            replies.flush()
            layer, bits, answer = pickle.load(sys.stdin.buffer)
            logits = np.einsum("th,eh->te", bits.view(ml_dtypes.bfloat16).astype(np.float32), every[layer]["router"])
            ids = np.argsort(-logits)[:, :top_k].copy()
            gates = np.exp(np.take_along_axis(logits, ids, 1))
            gates /= gates.sum(axis=1, keepdims=True)
            count, y = np.array([len(bits)], np.int32), np.zeros_like(bits)
            addresses = [array.ctypes.data for array in (count, ids, gates, bits, y)]
            started = time.perf_counter()
            layers[layer].forward(addresses[0], top_k, *addresses[1:], False)
            reply = time.perf_counter() - started, y if answer else None


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
