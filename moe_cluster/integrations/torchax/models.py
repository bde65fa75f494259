"""Swaps the sharded layer into a transformers model."""

from typing import Any

import torch
from jax.sharding import Mesh

from moe_cluster.checkpoint import Config
from moe_cluster.checkpoint.families import BUILT_IN
from moe_cluster.checkpoint.family import find_family
from moe_cluster.errors import ConfigError, needs_extra
from moe_cluster.integrations.torchax.layer import ShardedMoE, place
from moe_cluster.layer import StackedExperts
from moe_cluster.spec import Choices, MeshRoles, Routing


class _Experts(ShardedMoE):
    """Called as transformers calls a block's `experts`: its router has chosen already, and has applied the scale."""

    forward = ShardedMoE.routed  # type: ignore[assignment]


def shard_model(model: Any, mesh: Mesh, *, roles: MeshRoles = MeshRoles(), choices: Choices = Choices()) -> Any:
    """Moves a transformers model to torchax, in place: its experts sharded over `mesh`, the rest on every device.

    Experts that moe-cluster's `from_pretrained` has left with a service stay there.
    """
    with needs_extra("transformers"):
        from moe_cluster.integrations.transformers import RemoteExperts, check_now, moe_blocks, replace_experts

    blocks = moe_blocks(model)
    if not blocks:
        raise ConfigError(f"{type(model).__name__} has no MoE layer for moe-cluster to take over")
    config = Config.of(model.config.get_text_config().to_dict(), type(model.config).__name__)
    family = find_family(config, BUILT_IN)

    def sharded(layer: int, name: str, experts: Any) -> torch.nn.Module:
        spec = family.spec(config.of_layer(layer), "float32")
        if spec.output_norm or not spec.experts.gated or experts is None or hasattr(experts, "mlp"):
            raise ConfigError(f"shard_model does not take the form of {name}'s experts; use from_pretrained")
        w13, w2 = getattr(experts, "gate_up_proj", None), getattr(experts, "down_proj", None)
        if not (isinstance(w13, torch.Tensor) and isinstance(w2, torch.Tensor) and w13.itemsize > 1):
            raise ConfigError(f"{name} holds no float experts: load the model dequantised, and shard it only once")
        stacked = StackedExperts(
            *((w13.mT, w2.mT) if getattr(experts, "is_transposed", family.names.transposed) else (w13, w2)),
            w13_bias=getattr(experts, "gate_up_proj_bias", None),
            w2_bias=getattr(experts, "down_proj_bias", None),
            interleaved=not getattr(experts, "is_concatenated", not family.names.interleaved),
            activation=spec.experts.activation,
            gates_on=spec.experts.gates_on,
        )
        return _Experts(stacked, Routing(spec.routing.top_k), mesh, roles=roles, choices=choices)

    found = {layer: (name, getattr(block, "experts", None)) for layer, (name, block) in blocks.items()}
    own = {layer: one for layer, one in found.items() if not isinstance(one[1], RemoteExperts)}
    if len(own) < len(found):
        check_now(model)
    replace_experts(model, {layer: sharded(layer, *one) for layer, one in own.items()})
    _place_the_rest(model, mesh)
    return model


def _place_the_rest(model: torch.nn.Module, mesh: Mesh) -> None:
    placed: dict[torch.Tensor, torch.Tensor] = {}  # so that tied weights stay one array
    for module in model.modules():
        for tensors in () if isinstance(module, ShardedMoE) else (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    if tensor not in placed:
                        placed[tensor] = place(tensor, mesh)
                    tensors[name] = placed[tensor]
