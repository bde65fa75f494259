"""Takes the place of an MoE layer's weights and kernel. vLLM keeps the router, shared expert and routed scale."""

import math
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index

from moe_cluster.calls import Experts
from moe_cluster.errors import ConfigError, require_private_names
from moe_cluster.integrations.contract import routed_experts
from moe_cluster.integrations.vllm import REQUIREMENT


class ClusterMethod(FusedMoEMethodBase):
    """What vLLM calls a quantisation method: it owns a layer's weights, which here are none."""

    def __init__(self, layer_name: str, moe: Any) -> None:
        super().__init__(moe)
        self.layer_name, self.number = layer_name, extract_layer_index(layer_name)
        self.experts: Experts | None = None  # the loader connects, once it has seen every layer
        # vLLM gives its tensor-parallel ranks the same rows and sums their answers, unless it has split the sequence.
        summed = not moe.is_sequence_parallel and moe.tp_size * moe.ep_size > 1
        self._rank: int = get_tp_group().rank_in_group if summed else 0
        self._ranks: int = get_tp_group().world_size if summed else 1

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
        self._connected()

    def apply(self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any) -> torch.Tensor:
        return _untraced(x, topk_ids, topk_weights, self.layer_name)

    def compute(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """This rank's share of the rows, and zeros for the others: the ranks' sum holds each token once."""
        # The usual case, in few operations: each is slow when the experts have emptied the caches.
        if self._ranks == 1 and len(x) and math.isfinite(x.sum().item() + weights.sum().item()):
            return routed_experts(self._connected(), self.number, x, ids, weights)
        own = slice(len(x) * self._rank // self._ranks, len(x) * (self._rank + 1) // self._ranks)
        y = x.new_zeros(x.shape)
        # Padding and warm-up rows hold uninitialised memory. The service refuses NaN, where a kernel passes it on.
        y[own] = torch.nan
        finite = x[own].isfinite().all(dim=-1) & weights[own].isfinite().all(dim=-1)
        rows = finite.nonzero().squeeze(1) + own.start
        if len(rows):
            y[rows] = routed_experts(self._connected(), self.number, x[rows], ids[rows], weights[rows])
        return y

    def _connected(self) -> Experts:
        if self.experts is None:
            raise ConfigError(
                f"{self.layer_name} was not built by the moe-cluster plugin's loader; use --load-format auto"
            )
        return self.experts


@torch.library.custom_op("moe_cluster::routed_experts", mutates_args=())
def _untraced(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, layer_name: str) -> torch.Tensor:
    """An operator, because vLLM compiles its forward as one graph."""
    return get_forward_context().no_compile_layers[layer_name].routed_experts.quant_method.compute(x, ids, weights)


@_untraced.register_fake
def _(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, layer_name: str) -> torch.Tensor:
    return x.new_empty(x.shape)


def install() -> None:
    require_private_names(RoutedExperts, "_get_quant_method", library=REQUIREMENT)
    # On the base class: `register_oot` matches exact names, and so misses gpt-oss's subclass and any later one.
    RoutedExperts._get_quant_method = lambda layer, prefix, quant_config, moe: ClusterMethod(prefix, moe)
