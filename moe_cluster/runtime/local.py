"""The experts in the caller's own process, without Ray or gRPC."""

import copy
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, cast

import jax
import numpy as np
from tqdm import tqdm

from moe_cluster.arrays import FLOATS, is_torchax, is_traced, like, refusing_gradients, through_torchax
from moe_cluster.calls import Call, Description, Inputs, check_call
from moe_cluster.checkpoint import Model, ModelOptions, open_model
from moe_cluster.errors import CancelledError
from moe_cluster.kernels.cpu.torch_step import try_forward
from moe_cluster.layer import LayerWeights
from moe_cluster.planning.buckets import bucket_for
from moe_cluster.runtime.host import Runtime
from moe_cluster.runtime.inlined import inline
from moe_cluster.runtime.memory import limit_gpu_memory
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.spec import Activations, Choices, ComputeDtype, MeshShape, key_list
from moe_cluster.traced.call import TracedCall
from moe_cluster.wire.moe_pb2_dicts import UpdateProgressDict
from moe_cluster.wire.passes import LONGEST_WAIT_SECONDS, PassCall, Passes
from moe_cluster.wire.rows import bad_value
from moe_cluster.wire.rows import cast as cast_rows
from moe_cluster.wire.steps import Step, shard_rows

Weights = dict[int, LayerWeights[jax.Array]]  # by layer


@jax.tree_util.register_pytree_node_class
class LocalExperts:
    """`describe`, `forward` and `update`, as a `Client` has them. A program is compiled when it is first needed.

    It can be an argument of a jitted function. Its weights are then that program's arguments, and not constants in it.
    """

    def __init__(self, model: str, options: ModelOptions, runtime: RuntimeOptions) -> None:
        if "torch" in sys.modules:  # The engine has the same GPUs.
            limit_gpu_memory(is_shared=True)
        self._options = options
        self._runtime_options = runtime
        self._load(open_model(model, options))
        self._passes = Passes(list(self._version.specs))
        self._running = threading.Lock()  # All devices must see the steps in one order. A swap holds it too.
        self._updating = threading.Lock()
        self._swaps = 0  # that have begun or ended, so it is odd during one
        self._passes_may_begin = threading.Event()
        self._passes_may_begin.set()
        # JAX makes a copy wherever it puts a pytree together again, as it does for a program's arguments.
        self._original: LocalExperts | None = None
        self._arguments: Weights = {}
        self._first_argument: object = None
        self._is_captured = False  # Some program holds its weights as constants.

    def describe(self) -> Description:
        return (self._original or self)._description

    def forward(
        self, layer: int, x: Any, *, router_logits: Any = None, topk_ids: Any = None, topk_weights: Any = None
    ) -> Any:
        """As `Client.forward`. Inside `jax.jit` the layer becomes part of the program."""
        if is_torchax(x):
            routing = {"router_logits": router_logits, "topk_ids": topk_ids, "topk_weights": topk_weights}
            return through_torchax(self.forward, layer, x, **routing)
        if is_traced(layer, x, router_logits, topk_ids, topk_weights, self._first_argument):
            return self._trace(TracedCall.of(self.describe(), layer, x, router_logits, topk_ids, topk_weights))
        if self._original:
            routing = {"router_logits": router_logits, "topk_ids": topk_ids, "topk_weights": topk_weights}
            return self._original.forward(layer, x, **routing)
        call = self._enter(layer if type(layer) is int else self._description.layer(layer).layer)
        answered = False
        try:
            while True:  # A call that has met a swap is made again.
                swaps, version = self._swaps, self._description.version
                y = self._forward(layer, x, router_logits, topk_ids, topk_weights)
                if swaps == self._swaps and not swaps % 2:
                    break
                with self._running:
                    pass
            call.require_one_version("", version, {})
            answered = True
        finally:
            self._passes.leave(call, answered)
        return y

    def update(
        self,
        model: str | os.PathLike[str],
        *,
        adapter: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        on_progress: Callable[[UpdateProgressDict], object] | None = None,
    ) -> list[UpdateProgressDict]:
        """As `Client.update`: all of the new weights are served afterwards, or it raises and none are."""
        if self._original:
            return self._original.update(model, adapter=adapter, revision=revision, on_progress=on_progress)
        merged = None if adapter is None else os.fspath(adapter)
        options = replace(self._options, load_format="safetensors", revision=revision, adapter=merged)
        with self._updating:
            self._require_open()
            opened = open_model(os.fspath(model), options)
            self._version.require_same_shapes(opened)
            opened.download()
            try:
                new, is_kept, progress = self._stage(opened, on_progress)
                self._commit(new, is_kept)
            finally:
                self.runtime.discard()
        return progress

    def close(self) -> None:
        """Frees the weights."""
        own = self._original or self
        with own._running:
            own.runtime.unload()
            own._drop_captures()

    def tree_flatten(self) -> tuple[tuple[Weights], "LocalExperts"]:
        return (self._weights(),), self._original or self

    @classmethod
    def tree_unflatten(cls, original: "LocalExperts", children: tuple[Weights]) -> "LocalExperts":
        experts = copy.copy(original)
        experts._original = original
        (experts._arguments,) = children
        experts._first_argument = next(iter(jax.tree.leaves(children)), None)
        return experts

    def __enter__(self) -> "LocalExperts":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _weights(self) -> Weights:
        if self._original:  # A copy has its own, until an update.
            is_current = self._swaps == self._original._swaps or is_traced(self._first_argument)
            return self._arguments if is_current else self._original._weights()
        with self._running:
            self._require_open()
            weights = {layer: placed.weights for layer, placed in self.runtime.weights.layers.items()}
        if self.runtime.sharding.mesh.size > 1:
            return weights
        return jax.tree.map(lambda leaf: leaf.addressable_data(0), weights)  # without a mesh, to fit any caller's

    def _trace(self, call: TracedCall) -> jax.Array:
        own = self._original or self
        own._is_captured |= not is_traced(self._first_argument)
        return inline(call, own.runtime.sharding.plans, self._weights())

    def _drop_captures(self) -> None:
        """A jitted function that has captured the old weights is traced again at its next call."""
        if self._is_captured:
            self._is_captured = False
            jax.clear_caches()

    def _load(self, model: Model) -> None:
        options, devices = self._runtime_options, jax.local_devices()
        runtime = Runtime(model, options, devices[: options.mesh.devices] if options.mesh else devices)
        runtime.require_room(moves=False)
        runtime.settle_kernel()
        model.download()
        try:
            hashes = dict(tqdm(runtime.load_all({}), "loading layers", len(model.specs), leave=False, disable=None))
        except BaseException:
            runtime.unload()  # The traceback would keep its layers, where the old ones must go again.
            raise
        self.runtime = runtime
        self._adopt(model.as_read(hashes, options.choices))

    def _adopt(self, version: Model) -> None:
        self._version = version
        self._description = version.describe(self.runtime.sharding.buckets)

    def _enter(self, layer: int) -> PassCall:
        call = self._passes.enter(layer, threading.current_thread())
        if call.earlier or self._passes_may_begin.is_set():
            return call
        self._passes.leave(call, answered=False)
        self._passes_may_begin.wait()
        return self._enter(layer)

    def _stage(
        self, model: Model, tell: Callable[[UpdateProgressDict], object] | None
    ) -> tuple[Model, bool, list[UpdateProgressDict]]:
        new, progress = model, []
        for layer in model.specs:
            hashes, is_kept = self.runtime.stage(model, layer)
            new = new.as_read({layer: hashes}, self._runtime_options.choices)
            progress.append(cast(UpdateProgressDict, new.progress(layer, self._version)))
            if tell:
                tell(progress[-1])
        new.describe(())  # It reads the samples, which may fail too.
        return new, is_kept, progress

    def _commit(self, new: Model, is_kept: bool) -> None:
        old, until = self._version, time.monotonic() + LONGEST_WAIT_SECONDS
        self._passes_may_begin.clear()
        try:
            while self._passes.any_under_way(but=threading.current_thread()) and time.monotonic() < until:
                time.sleep(1e-3)
            with self._running:
                self._require_open()
                self._swaps += 1
                try:
                    self._swap(new, is_kept)
                except BaseException:
                    self._swap(old, is_kept=False)
                    raise
                finally:
                    self._swaps += 1
                    self._drop_captures()
        finally:
            self._passes_may_begin.set()

    def _swap(self, version: Model, is_kept: bool) -> None:
        if is_kept:
            self.runtime.commit(version.changed_layers(self._version))
            self._adopt(version)
        else:
            self.runtime.unload()
            self._load(version)

    def _require_open(self) -> None:
        if not self.runtime.runners:
            raise CancelledError("these experts have been closed")

    def _forward(self, layer: int, x: Any, router_logits: Any, topk_ids: Any, topk_weights: Any) -> Any:
        largest = self._description.buckets[-1]
        native = self.runtime.whole_steps.get(layer) if type(layer) is int else None
        if native and (y := try_forward(native, largest, x, router_logits, topk_ids, topk_weights)) is not None:
            return refusing_gradients(y, x, router_logits, topk_weights)
        call = check_call(self._description.layer(layer), Inputs.of(x, router_logits, topk_ids, topk_weights))
        if native and call.source in native.sources and 0 < call.tokens <= largest:
            rows, *routing = call.arrays
            if done := native.run(call.source, [cast_rows(rows, FLOATS[native.spec.dtype]), *routing]):
                return like(x, router_logits, topk_weights)(cast_rows(done[0], rows.dtype))
        y = np.empty(call.arrays[0].shape, call.arrays[0].dtype)
        for first in range(0, call.tokens, largest):
            self._run(call, first, y[first : first + largest])
        return like(x, router_logits, topk_weights)(y)

    def _run(self, call: Call, first: int, y: np.ndarray) -> None:
        """One step, which fills `y` with the answers from token `first` on."""
        bucket, role = bucket_for(len(y), self._description.buckets), self.runtime.sharding.role
        rows = {shard: shard_rows(len(y), bucket // role.shards, shard) for shard in role.needs}
        shards = {shard: [[array[first:][own] for array in call.arrays]] for shard, own in rows.items()}
        with self._running:
            self._require_open()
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
    token: str | bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    ignore_setting: str | Iterable[str] = (),
    mesh: MeshShape | str | None = None,
    backend: str = "auto",
    exchange: str = "auto",
    kernel: str = "auto",
    threads: int | None = None,
    max_batch_tokens: int = RuntimeOptions.max_batch_tokens,
    deterministic: bool = False,
    fp8_dispatch: bool = False,
    activations: Activations | None = None,
) -> LocalExperts:
    """Loads a model's experts onto this process's JAX devices. The arguments are `moe-cluster serve`'s flags."""
    chosen, merged = None if layers is None else tuple(layers), None if adapter is None else os.fspath(adapter)
    ignored = key_list(ignore_setting) if isinstance(ignore_setting, str) else tuple(filter(None, ignore_setting))
    options = ModelOptions(chosen, dtype, quantize, load_format, revision, token, merged, ignored)
    shape = MeshShape.parse(mesh) if isinstance(mesh, str) else mesh
    choices = Choices(backend, exchange, kernel, threads, deterministic, fp8_dispatch, activations)
    runtime = RuntimeOptions(shape, choices, max_batch_tokens)
    return LocalExperts(os.fspath(model), options, runtime)
