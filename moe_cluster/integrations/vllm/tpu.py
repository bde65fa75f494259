"""vLLM on a TPU, where tpu-inference traces the whole step into one JAX program.

Remote experts are a callback to the host. `local` ones are our layer on the engine's own mesh, with their weights as
arguments of the program.
"""

import os
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.sharding import Mesh
from tpu_inference.layers.common.sharding import ShardingAxisName
from tpu_inference.layers.vllm.custom_ops.fused_moe import VllmMoERunner
from tpu_inference.models.vllm.vllm_model_wrapper_context import get_vllm_model_wrapper_context

from moe_cluster.calls import Description, Experts
from moe_cluster.checkpoint import Model
from moe_cluster.errors import ConfigError, require_private_names
from moe_cluster.integrations.torchax.compat import torchax
from moe_cluster.integrations.vllm import REQUIREMENT
from moe_cluster.integrations.vllm.method import Weightless
from moe_cluster.layer import Choices, ShardedExperts, TopK, make_plan, shard_weights
from moe_cluster.layer.routing import choose
from moe_cluster.spec import MeshRoles, Routing

_IMPLEMENTATION = "MODEL_IMPL_TYPE"
jax_view, torch_view = torchax.interop.jax_view, torchax.interop.torch_view


class TpuMethod(Weightless):
    def __init__(self, layer_name: str, moe: Any) -> None:
        super().__init__(layer_name, moe)
        self._sharded: Any = None  # the structure of `local` experts, whose arrays are the layer's buffers
        self._routing: Routing | None = None

    @property
    def is_monolithic(self) -> bool:
        """It routes too. vLLM's routers call kernels that only a GPU has, and tpu-inference's ignores groups."""
        return True

    def route_as(self, layer: Any, served: Description) -> None:
        routing = served.layer(self.number).routing
        if routing.by_client and not layer.custom_routing_function:
            raise ConfigError(f"on a TPU, the moe-cluster plugin cannot route {self.layer_name}: {routing.by_client}")
        # Some models have vLLM apply the routed scale afterwards. The layer's own is then 1.
        self._routing = replace(routing, scale=layer.routed_scaling_factor)

    def hold(self, layer: Any, model: Model) -> None:
        """Loads `local` experts. As buffers they become arguments of the program, and not constants inside it."""
        mesh = layer.quant_config.mesh
        use_ep = layer.quant_config.vllm_config.parallel_config.enable_expert_parallel
        plan = make_plan(model.specs[self.number], mesh, Choices("gmm_ep" if use_ep else "gmm_tp"), _roles(mesh))
        leaves, self._sharded = jax.tree.flatten(ShardedExperts(shard_weights(model.reader(self.number), plan), plan))
        for index, leaf in enumerate(leaves):
            layer.register_buffer(f"packed_{index}", torch_view(leaf), persistent=False)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._sharded is None:
            self.connected()

    def apply_monolithic(self, layer: Any, x: torch.Tensor, router_logits: torch.Tensor, **_: Any) -> torch.Tensor:
        chosen, rows = self._route(layer, x, router_logits), jax_view(x)
        if layer.quant_config.vllm_config.aux_output_config.enable_return_routed_experts:
            get_vllm_model_wrapper_context().expert_indices_list.append(chosen.ids)
        if self._sharded is None:
            return torch_view(_call(self.connected(), self.number, rows, chosen))
        leaves = [jax_view(getattr(layer, f"packed_{index}")) for index in range(self._sharded.num_leaves)]
        return torch_view(jax.tree.unflatten(self._sharded, leaves)(rows, chosen))

    def _route(self, layer: Any, x: torch.Tensor, logits: torch.Tensor) -> TopK:
        assert self._routing
        if self._routing.by_client:
            weights, ids = layer.custom_routing_function(x, logits, layer.top_k, layer.renormalize)
            return TopK(jax_view(ids), jax_view(weights))
        bias = layer.e_score_correction_bias
        bias = None if bias is None else jax_view(bias).astype(jnp.float32)
        return choose(jax_view(logits).astype(jnp.float32), bias, self._routing)


def install() -> None:
    """tpu-inference has a few models of its own, written in flax. The plugin works on vLLM's version of each."""
    if (chosen := os.environ.get(_IMPLEMENTATION, "auto")) not in ("auto", "vllm"):
        raise ConfigError(f"the moe-cluster plugin needs vLLM's own models; unset {_IMPLEMENTATION}={chosen}")
    os.environ[_IMPLEMENTATION] = "vllm"
    require_private_names(VllmMoERunner, "_fused_output_is_reduced", library=REQUIREMENT)
    stock = VllmMoERunner._fused_output_is_reduced.fget
    # Else it would take our whole answer for one device's part, and sum it over the mesh with the shared expert's.
    VllmMoERunner._fused_output_is_reduced = property(
        lambda runner: isinstance(runner.routed_experts.quant_method, TpuMethod) or stock(runner)
    )


def _roles(mesh: Mesh) -> MeshRoles:
    def axes(names: str | tuple[str, ...]) -> tuple[str, ...]:
        return tuple(axis for axis in ((names,) if isinstance(names, str) else names) if axis in mesh.axis_names)

    data, tokens = axes(ShardingAxisName.MLP_DATA), axes(ShardingAxisName.ATTN_DATA)
    others = tuple(axis for axis in mesh.axis_names if axis not in tokens)
    return MeshRoles(data, tuple(axis for axis in tokens if axis not in data), others, ())


def _call(experts: Experts, layer: int, x: jax.Array, chosen: TopK) -> jax.Array:
    """Padding rows may hold anything. The service refuses NaN, where a kernel passes it on."""
    finite = (jnp.isfinite(x).all(axis=1) & jnp.isfinite(chosen.weights).all(axis=1))[:, None]
    ids, weights = jnp.where(finite, chosen.ids, -1), jnp.where(finite, chosen.weights, 0)
    return jnp.where(finite, experts.forward(layer, x, topk_ids=ids, topk_weights=weights), jnp.nan)
