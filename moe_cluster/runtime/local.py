"""The experts in the caller's own process, without Ray or gRPC."""

import os
import threading
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from moe_cluster.arrays import like, refusing_gradients
from moe_cluster.calls import Call, Description, Inputs, check_call
from moe_cluster.checkpoint import Model, ModelOptions, open_model
from moe_cluster.errors import CancelledError
from moe_cluster.kernels.cpu.torch_step import try_forward
from moe_cluster.planning.buckets import bucket_for
from moe_cluster.runtime.host import Runtime
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.spec import Activations, Choices, ComputeDtype, MeshShape
from moe_cluster.wire.rows import bad_value
from moe_cluster.wire.steps import Step, shard_rows


class LocalExperts:
    """The same `describe` and `forward` as a `Client`. A bucket's program is compiled when it is first needed."""

    def __init__(self, model: Model, options: RuntimeOptions) -> None:
        devices = jax.local_devices()
        self.runtime = runtime = Runtime(model, options, devices[: options.mesh.devices] if options.mesh else devices)
        runtime.require_room(moves=False)
        runtime.settle_kernel()
        model.download()
        list(tqdm(runtime.load_all(model.reader, {}), "loading layers", len(model.specs), leave=False, disable=None))
        self._buckets = runtime.sharding.buckets
        self._description = Description(model.name, model.model_type, model.layer_infos(), self._buckets)
        self._running = threading.Lock()  # All devices must see the steps in one order.

    def describe(self) -> Description:
        return self._description

    def forward(
        self, layer: int, x: Any, *, router_logits: Any = None, topk_ids: Any = None, topk_weights: Any = None
    ) -> Any:
        """As `Client.forward`."""
        largest = self._buckets[-1]
        if router_logits is None and type(layer) is int and (native := self.runtime.whole_steps.get(layer)):
            y = try_forward(native, largest, x, topk_ids, topk_weights)
            if y is not None:
                return refusing_gradients(y, x, topk_weights)
        call = check_call(self._description.layer(layer), Inputs.of(x, router_logits, topk_ids, topk_weights))
        y = np.empty(call.arrays[0].shape, call.arrays[0].dtype)
        for first in range(0, call.tokens, largest):
            self._run(call, first, y[first : first + largest])
        return like(x, router_logits, topk_weights)(y)

    def close(self) -> None:
        """Frees the weights."""
        with self._running:
            self.runtime.unload()

    def __enter__(self) -> "LocalExperts":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, call: Call, first: int, y: np.ndarray) -> None:
        """One step, which fills `y` with the answers from token `first` on."""
        bucket, role = bucket_for(len(y), self._buckets), self.runtime.sharding.role
        rows = {shard: shard_rows(len(y), bucket // role.shards, shard) for shard in role.needs}
        shards = {shard: [[array[first:][own] for array in call.arrays]] for shard, own in rows.items()}
        with self._running:
            if not self.runtime.runners:
                raise CancelledError("these experts have been closed")
            results = self.runtime.run(Step(call.layer, call.source, bucket, dtype=y.dtype), shards)
        for shard, result in results.items():
            if result.bad_rows:
                token = first + rows[shard].start + result.bad_rows[0]
                raise bad_value(self._description.layer(call.layer), call, token)
            y[rows[shard]] = result.y


def load(
    model: str | os.PathLike[str],
    layers: Iterable[int] | None = None,
    *,
    dtype: ComputeDtype | None = None,
    quantize: str | None = None,
    load_format: str = "safetensors",
    revision: str | None = None,
    token: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    mesh: MeshShape | str | None = None,
    backend: str = "auto",
    exchange: str = "auto",
    kernel: str = "auto",
    max_batch_tokens: int = RuntimeOptions.max_batch_tokens,
    deterministic: bool = False,
    fp8_dispatch: bool = False,
    activations: Activations | None = None,
) -> LocalExperts:
    """Loads a model's experts onto this process's JAX devices. The arguments are `moe-cluster serve`'s flags."""
    chosen, merged = None if layers is None else tuple(layers), None if adapter is None else os.fspath(adapter)
    options = ModelOptions(chosen, dtype, quantize, load_format, revision, token, merged)
    shape = MeshShape.parse(mesh) if isinstance(mesh, str) else mesh
    choices = Choices(backend, exchange, kernel, None, deterministic, fp8_dispatch, activations)
    runtime = RuntimeOptions(shape, choices, max_batch_tokens)
    return LocalExperts(open_model(os.fspath(model), options), runtime)
