"""The module itself. Tensors cross between torch and JAX as views, so a call copies nothing."""

from typing import Any

import jax
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float, Int
from torch import Tensor

from moe_cluster.arrays import refusing_gradients, to_host
from moe_cluster.errors import InvalidArgumentError
from moe_cluster.integrations.torchax.compat import torchax
from moe_cluster.layer import StackedExperts, TopK
from moe_cluster.spec import Choices, ComputeDtype, MeshRoles, Routing


class ShardedMoE(torch.nn.Module):
    """Routed experts, sharded over `mesh`. The caller keeps the router's projection and any shared expert."""

    def __init__(
        self,
        experts: StackedExperts,
        routing: Routing,
        mesh: Mesh,
        *,
        roles: MeshRoles = MeshRoles(),
        choices: Choices = Choices(),
        dtype: ComputeDtype | None = None,
    ) -> None:
        super().__init__()
        sharded = experts.shard(routing, mesh, roles=roles, choices=choices, dtype=dtype)
        self.plan = sharded.plan
        leaves, self._tree = jax.tree.flatten(sharded)
        # As buffers they become a jitted program's arguments, and not constants inside it.
        for index, leaf in enumerate(leaves):
            self.register_buffer(f"packed_{index}", torchax.interop.torch_view(leaf))

    def forward(
        self, hidden_states: Float[Tensor, "*T H"], router_logits: Float[Tensor, "*T E"]
    ) -> Float[Tensor, "*T H"]:
        """Routes by `routing`, its scale included."""
        y = self._run(hidden_states, self._rows("router_logits", router_logits))
        return refusing_gradients(y, hidden_states, router_logits)

    def routed(
        self, hidden_states: Float[Tensor, "*T H"], topk_ids: Int[Tensor, "*T K"], topk_weights: Float[Tensor, "*T K"]
    ) -> Float[Tensor, "*T H"]:
        """With the weights as given. An id of -1 is skipped."""
        ids, weights = self._rows("topk_ids", topk_ids), self._rows("topk_weights", topk_weights)
        if ids.dtype.kind not in "iu":
            raise InvalidArgumentError(f"topk_ids: expected integers, got {ids.dtype}")
        return refusing_gradients(self._run(hidden_states, TopK(ids, weights)), hidden_states, topk_weights)

    def extra_repr(self) -> str:
        plan = self.plan
        return f"experts={plan.spec.num_experts}, {plan.shape}, {plan.backend}, {plan.exchange}, {plan.kernel.name}"

    def _apply(self, fn: Any, recurse: bool = True) -> "ShardedMoE":
        """`to`, `float` and the like pass this module by: a cast would break the kernel's packed weights."""
        return self

    def _run(self, hidden_states: Tensor, routing: jax.Array | TopK) -> Tensor:
        x = self._rows("hidden_states", hidden_states)
        experts = jax.tree.unflatten(self._tree, torchax.interop.jax_view(list(self._buffers.values())))
        return torchax.interop.torch_view(experts(x, routing).reshape(tuple(hidden_states.shape)))

    def _rows(self, name: str, tensor: Tensor) -> jax.Array:
        if not isinstance(tensor, torchax.tensor.Tensor | torchax.view.View) or not tensor.ndim:
            raise InvalidArgumentError(f"{name}: expected a torchax tensor with a last dimension; see `place`")
        array, mesh = torchax.interop.jax_view(tensor), self.plan.mesh
        # `to("jax")` pins a tensor to one device, and JAX does not mix that with arrays on a mesh.
        if not isinstance(array, jax.core.Tracer) and array.sharding.device_set != set(mesh.devices.flat):
            array = jax.device_put(array, NamedSharding(mesh, PartitionSpec()))
        return array if array.ndim == 2 else jax.lax.collapse(array[None], 0, -1)


def place(tensor: Tensor, mesh: Mesh, spec: PartitionSpec = PartitionSpec()) -> Tensor:
    """A torch tensor as a torchax tensor on `mesh`: by default, whole on every device."""
    array = to_host("tensor", tensor)
    return torchax.interop.torch_view(jax.device_put(array, NamedSharding(mesh, spec), may_alias=False))
