"""The peers that are not transformers' own: `lax.ragged_dot`, and the ways to vLLM's and KTransformers' kernels."""

import functools
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from benchmarks.layer.shapes import router_of
from benchmarks.timing import Seconds
from moe_cluster.arrays import like, to_numpy
from moe_cluster.checkpoint.quantize import encode
from moe_cluster.formats import MXFP4, WeightFormat

VLLM_PYTHON = Path(".venv-vllm/bin/python")
PEERS_FOLDER = Path("build/peers")  # as in tools/peers.mk
KT_FOLDER = PEERS_FOLDER / "kt"


def plain_weights(block: Any) -> dict[str, Any]:
    """In vLLM's layout. Every shape here takes the softmax of its top logits. gpt-oss's gate and up interleave."""
    experts, router = block.experts, router_of(block)
    weights = {"router": router.weight, "w13": experts.gate_up_proj, "w2": experts.down_proj}
    if hasattr(experts, "down_proj_bias"):
        weights |= {"w13": weights["w13"].mT, "w2": weights["w2"].mT, "router_bias": router.bias}
        weights |= {"b13": experts.gate_up_proj_bias, "b2": experts.down_proj_bias}
    return {name: tensor.detach().contiguous() for name, tensor in weights.items()}


class RaggedDot:
    def __init__(self, blocks: Sequence[Any], top_k: int) -> None:
        self._top_k = top_k
        self._layers = [
            {name: jnp.asarray(to_numpy(name, t.mT if t.ndim == 3 else t)) for name, t in plain_weights(b).items()}
            for b in blocks
        ]

    def __call__(self, layer: int, x: torch.Tensor) -> Any:
        return like(x)(jax.device_get(_ragged_layer(to_numpy("x", x), self._layers[layer], self._top_k)))


@functools.partial(jax.jit, static_argnums=2)
def _ragged_layer(x: jax.Array, weights: dict[str, jax.Array], top_k: int) -> jax.Array:
    logits, ids = lax.top_k(x @ weights["router"].T + weights.get("router_bias", 0), top_k)
    order = jnp.argsort(ids.reshape(-1))
    experts, sizes = ids.reshape(-1)[order], jnp.bincount(ids.reshape(-1), length=len(weights["w2"]))
    both = lax.ragged_dot(x[order // top_k], weights["w13"], sizes)
    if "b13" in weights:
        both += weights["b13"][experts]
        gate, up = jnp.minimum(both[:, ::2], 7), jnp.clip(both[:, 1::2], -7, 7)
        hidden = (up + 1) * gate * jax.nn.sigmoid(1.702 * gate)
    else:
        gate, up = jnp.split(both, 2, axis=1)
        hidden = jax.nn.silu(gate) * up
    rows = lax.ragged_dot(hidden, weights["w2"], sizes) + (weights["b2"][experts] if "b2" in weights else 0)
    gates = jax.nn.softmax(logits.astype(jnp.float32))
    return (rows[jnp.argsort(order)].reshape(len(x), top_k, -1) * gates[..., None]).sum(axis=1).astype(x.dtype)


class Piped:
    """A peer in a process of its own, where it times itself."""

    def __init__(self, command: Sequence[object], *given: object) -> None:
        process: Any = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._process = process
        try:
            for one in given:
                pickle.dump(one, self._process.stdin)
            self._process.stdin.flush()
            pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise subprocess.CalledProcessError(self._process.wait(), str(command[1])) from None

    def __call__(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._ask(layer, x, True)[1]).view(torch.bfloat16)

    def time(self, layer: int, x: torch.Tensor) -> Seconds:
        return Seconds(self._ask(layer, x, False)[0])

    def close(self) -> None:
        self._process.communicate()

    def _ask(self, layer: int, x: torch.Tensor, answer: bool) -> Any:
        pickle.dump((layer, x.view(torch.int16).numpy(), answer), self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


class Vllm(Piped):
    def __init__(self, blocks: Sequence[Any], top_k: int) -> None:
        with tempfile.NamedTemporaryFile(dir="build") as file:
            torch.save([plain_weights(block) for block in blocks], file.name)
            super().__init__([VLLM_PYTHON, Path(__file__).with_name("vllm_kernel.py"), file.name, top_k])


class KTransformers(Piped):
    """`element` is `mxfp4` or `int4`. It takes bfloat16 scales for groups of 32, and int4 values plus 8."""

    def __init__(self, blocks: Sequence[Any], top_k: int, element: str) -> None:
        def arrays(matrix: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
            coded = encode(
                matrix.float().numpy(), MXFP4 if element == "mxfp4" else WeightFormat("int4", 32, "bfloat16")
            )
            assert coded.scales is not None
            if element == "mxfp4":
                return coded.values, coded.scales.astype(np.uint16) << 7
            return coded.values ^ 0x88, coded.scales

        layers = []
        for weights in map(plain_weights, blocks):
            stacks = zip(("gate", "up", "down"), (*weights["w13"].chunk(2, 1), weights["w2"]), strict=True)
            layers.append({"router": weights["router"].float().numpy()} | {n: list(map(arrays, s)) for n, s in stacks})
        super().__init__([sys.executable, Path(__file__).with_name("kt_kernel.py"), KT_FOLDER, element, top_k], layers)
