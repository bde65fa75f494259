"""Takes the place of an MoE layer's weights and kernel. vLLM keeps the router, shared expert and routed scale."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture, eager_break_during_capture
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index

from moe_cluster.arrays import fetched, sent_to
from moe_cluster.calls import Experts
from moe_cluster.errors import ConfigError, require_private_names
from moe_cluster.integrations.contract import routed_experts
from moe_cluster.integrations.vllm import REQUIREMENT

require_private_names(RoutedExperts, "_get_quant_method", library=REQUIREMENT)

_stock_method = RoutedExperts._get_quant_method
_kept: ContextVar[Collection[int] | None] = ContextVar("kept", default=())  # None: every layer


class Weightless(FusedMoEMethodBase):
    """What vLLM calls a quantisation method: it owns a layer's weights, which here are none."""

    def __init__(self, layer_name: str, moe: Any) -> None:
        super().__init__(moe)
        self.layer_name = layer_name
        self.number = extract_layer_index(layer_name)
        self.experts: Experts | None = None  # the loader connects, once it has seen every layer

    @property
    def supports_internal_mk(self) -> bool:
        """Tells vLLM that we move the tokens, so that its data-parallel ranks do not gather each other's."""
        return True

    def create_weights(self, *_: Any, **__: Any) -> None:
        pass

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *_: Any) -> tuple[int, int]:
        return hidden_size, intermediate_size

    def process_weights_after_loading(self, layer: Any) -> None:
        self.connected()

    def connected(self) -> Experts:
        if self.experts is None:
            raise ConfigError(
                f"{self.layer_name} was not built by the moe-cluster plugin's loader; use --load-format auto"
            )
        return self.experts


class ClusterMethod(Weightless):
    """For CPUs and GPUs."""

    def __init__(self, layer_name: str, moe: Any) -> None:
        super().__init__(layer_name, moe)
        self.calls = 0  # A CUDA graph that had swallowed the call would leave this as it is.
        # vLLM gives its tensor-parallel ranks the same rows and sums their answers, unless it has split the sequence.
        summed = not moe.is_sequence_parallel and moe.tp_size * moe.ep_size > 1
        self._rank: int = get_tp_group().rank_in_group if summed else 0
        self._ranks: int = get_tp_group().world_size if summed else 1
        # A piecewise graph ends before this call, and makes it again in every replay.
        self._between_graphs = eager_break_during_capture(self.compute)

    @property
    def mk_can_overlap_shared_experts(self) -> bool:
        """Has vLLM hand us the shared expert, to run while the rows are away."""
        return True

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The answers go into tensors that are made here, since a replayed graph reads them at fixed addresses."""
        y, shared_x, shared_y = x.new_empty(x.shape), None, None
        if shared_experts is not None and shared_experts._output[shared_experts._output_idx] is None:
            shared_x, shared_y = shared_experts_input, torch.empty_like(shared_experts_input)
            shared_experts._output[shared_experts._output_idx] = shared_y
        call = _untraced if torch.compiler.is_compiling() else self._between_graphs
        call(x, topk_ids, topk_weights, y, shared_x, shared_y, self.layer_name)
        return y

    def compute(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        y: torch.Tensor,
        shared_x: torch.Tensor | None,
        shared_y: torch.Tensor | None,
        layer_name: str,
    ) -> None:
        # The kernels so far were recorded and not run, so no input has values.
        if BreakableCUDAGraphCapture.is_active():
            return

        def run_shared() -> None:
            assert shared_y is not None
            shared_y.copy_(_runner(layer_name).shared_experts._layer(shared_x))

        x, ids, weights = fetched(x, ids, weights)
        y.copy_(sent_to(y.device, self._answer(x, ids, weights, None if shared_y is None else run_shared)))
        self.calls += 1

    def _answer(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, meanwhile: Callable[[], None] | None
    ) -> torch.Tensor:
        """This rank's share of the rows, and zeros for the others: the ranks' sum holds each token once."""
        # The usual case, in few operations: each is slow when the experts have emptied the caches.
        if self._ranks == 1 and len(x) and math.isfinite(x.sum().item() + weights.sum().item()):
            return routed_experts(self.connected(), self.number, x, ids, weights, meanwhile)
        own = slice(len(x) * self._rank // self._ranks, len(x) * (self._rank + 1) // self._ranks)
        y = x.new_zeros(x.shape)
        # Padding and warm-up rows hold uninitialised memory. The service refuses NaN, where a kernel passes it on.
        y[own] = torch.nan
        finite = x[own].isfinite().all(dim=-1) & weights[own].isfinite().all(dim=-1)
        rows = finite.nonzero().squeeze(1) + own.start
        if len(rows):
            y[rows] = routed_experts(self.connected(), self.number, x[rows], ids[rows], weights[rows], meanwhile)
        elif meanwhile:
            meanwhile()
        return y


@torch.library.custom_op("moe_cluster::routed_experts", mutates_args=("y", "shared_y"))
def _untraced(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    y: torch.Tensor,
    shared_x: torch.Tensor | None,
    shared_y: torch.Tensor | None,
    layer_name: str,
) -> None:
    """An operator, because vLLM compiles its forward as one graph."""
    _runner(layer_name).routed_experts.quant_method.compute(x, ids, weights, y, shared_x, shared_y, layer_name)


def _runner(layer_name: str) -> Any:
    return get_forward_context().no_compile_layers[layer_name]


@contextmanager
def keeping(layers: Collection[int] | None) -> Iterator[None]:
    """While a model is built: these of its layers get vLLM's own weights and kernel. None stands for all."""
    token = _kept.set(layers)
    try:
        yield
    finally:
        _kept.reset(token)


def install(method: Callable[[str, Any], Weightless]) -> None:
    def choose(layer: Any, prefix: str, quant_config: Any, moe: Any) -> Any:
        kept = _kept.get()
        if kept is None or extract_layer_index(prefix) in kept:
            return _stock_method(layer, prefix, quant_config, moe)
        return method(prefix, moe)

    # On the base class: `register_oot` matches exact names, and so misses gpt-oss's subclass and any later one.
    RoutedExperts._get_quant_method = choose
