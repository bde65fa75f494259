"""Refuses a list of addresses that serve different models."""

from collections.abc import Iterator

from moe_cluster.calls import Description
from moe_cluster.errors import ConfigError

Served = tuple[str, Description]  # an address, and what it serves

_SHAPES = "hidden", "num_experts", "width", "routing", "activation", "shared_width"


def require_same_model(one: Served, other: Served, weights_too: bool) -> None:
    """Weights are compared only when an address is first met. Later they may differ, and digests then show that."""
    for what, ours, theirs in _comparisons(one[1], other[1], weights_too):
        if ours != theirs and "" not in (ours, theirs):  # Random weights have no fingerprints.
            raise ConfigError(
                f"{one[0]} serves {one[1].model} and {other[0]} serves {other[1].model}, which are different models: "
                f"{what} is {ours} at one and {theirs} at the other"
            )


def _comparisons(one: Description, other: Description, weights_too: bool) -> Iterator[tuple[str, object, object]]:
    yield "the model_type", one.model_type, other.model_type
    yield "the hidden size", one.layers[0].hidden, other.layers[0].hidden
    # An update passes from one service to the next, so it is enough that the two once served the same.
    updated = one.earlier_fingerprints or other.earlier_fingerprints
    histories = [{description.model_fingerprint, *description.earlier_fingerprints} for description in (one, other)]
    if weights_too and not histories[0] & histories[1]:
        yield "the model_fingerprint", one.model_fingerprint, other.model_fingerprint
    by_number = {info.layer: info for info in other.layers}
    for ours in one.layers:
        if theirs := by_number.get(ours.layer):
            fields = list(_SHAPES)
            if weights_too and not updated:
                same_formats = ours.checkpoint_digest.split(":")[0] == theirs.checkpoint_digest.split(":")[0]
                fields += ["router_fingerprint", *["checkpoint_digest"] * same_formats]
            yield from ((f"layer {ours.layer}'s {name}", getattr(ours, name), getattr(theirs, name)) for name in fields)
