"""Layers whose experts an engine keeps and computes itself. Each saves a round trip in every step."""

import operator
from collections.abc import Collection, Iterable

from moe_cluster.calls import Description
from moe_cluster.client.sameness import StoredExperts
from moe_cluster.errors import CheckpointError, ConfigError


def read_kept_layers(given: Iterable[int]) -> list[int]:
    try:
        return sorted(set(map(operator.index, given)))
    except TypeError:
        raise ConfigError(f"keep_layers must be layers' numbers, such as [0, 1] or range(4); got {given!r}") from None


def remote_layers(moe_layers: Collection[int], kept: Collection[int]) -> list[int]:
    if unknown := sorted(set(kept) - set(moe_layers)):
        raise ConfigError(f"layers {unknown} cannot be kept: the model's MoE layers are {sorted(moe_layers)}")
    if set(kept) == set(moe_layers):
        raise ConfigError("every MoE layer is kept, which leaves moe-cluster nothing to compute")
    return [layer for layer in moe_layers if layer not in kept]


def served_too(served: Description, kept: Collection[int]) -> list[int]:
    """The service need not hold a kept layer. If it does, the two copies can be compared."""
    return [info.layer for info in served.layers if info.layer in kept]


def adapted_layers(served: Description, layers: Collection[int]) -> list[int]:
    """Those of `layers` that the service's adapter may change, for all that the service shows of it."""
    untouched = {info.layer for info in served.layers if not StoredExperts.of(info.checkpoint_digest).adapter}
    return [layer for layer in layers if layer not in untouched] if served.origin.adapter_digest else []


def require_unadapted(kept: Collection[int], adapted: Collection[int], adapter: str) -> None:
    if both := sorted(set(kept) & set(adapted)):
        raise ConfigError(
            f"the engine keeps the experts of layers {both}, and cannot apply the adapter {adapter} to them; leave "
            "those layers to the service, or merge the adapter with PEFT's merge_and_unload and give both the result"
        )


def lacking_kept_experts(name: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"{name} lacks {what}, which the engine keeps; load the whole checkpoint, or export it again with --keep-layers"
    )
