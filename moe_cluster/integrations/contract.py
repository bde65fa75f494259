"""What every engine's adapter agrees with the service, in one place.

The engine keeps its router, the routed scale, its shared expert and any latent projections. It sends each token's
experts with their weights, and the service applies exactly those to the routed experts and adds nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

from moe_cluster.calls import Description, Experts
from moe_cluster.client import Client
from moe_cluster.client.settings import LOOPBACK
from moe_cluster.errors import ConfigError, DeadlineExceededError
from moe_cluster.kernels.cpu.openmp import asleep
from moe_cluster.transport.credentials import Tls

_FIRST_CALL_SECONDS = 3.0
# An error in a forward pass ends an engine, so a restart of the service is waited out: for less than the 300 s
# after which vLLM gives up on a step.
_PATIENCE_SECONDS = 240.0


def connect(experts: Experts | str | Sequence[str], token: str | None = None, tls: Tls | None = None) -> Experts:
    """A mistaken address is reported in seconds. Several may hold the same layers, or different ones."""
    if isinstance(experts, Client) and not experts.pinned:  # An engine's own weights fit only those that it checks now.
        experts.pin()
    if not isinstance(experts, Sequence):
        return experts
    with Client(experts, timeout=_FIRST_CALL_SECONDS, token=token, tls=tls) as first, suppress(DeadlineExceededError):
        first.describe()  # one that is merely slow gets the longer time
    return Client(experts, timeout=_PATIENCE_SECONDS, token=token, tls=tls, pin=True)


def routed_experts(
    experts: Experts, layer: int, x: Any, ids: Any, weights: Any, meanwhile: Callable[[], object] | None = None
) -> Any:
    """`meanwhile` is the engine's own work for the time of the call: its shared expert."""
    if not isinstance(experts, Client):
        if meanwhile:
            meanwhile()
        return experts.forward(layer, x, topk_ids=ids, topk_weights=weights)
    rest = asleep if experts.address.startswith(LOOPBACK) else nullcontext
    if not meanwhile:
        with rest():  # before sending, since the host may take this core the moment that the rows arrive
            return experts.forward(layer, x, topk_ids=ids, topk_weights=weights)
    with ExitStack() as until_answered:

        def wait() -> None:
            meanwhile()
            until_answered.enter_context(rest())

        return experts.forward(layer, x, topk_ids=ids, topk_weights=weights, meanwhile=wait)


def require_same_layer(served: Description, layer: int, engine: Mapping[str, object]) -> None:
    """`engine` holds what the engine knows of its layer, by the names of `LayerInfo`'s fields, and `top_k`."""
    numbers = [info.layer for info in served.layers]
    if layer not in numbers:
        raise ConfigError(f"the model needs layer {layer}, but the service has only layers {numbers} of {served.model}")
    info = served.layer(layer)
    theirs = {**vars(info), "hidden": info.latent or info.hidden, "top_k": info.routing.top_k}
    differences = [
        f"{name} is {value} here and {theirs[name]} there"
        for name, value in engine.items()
        if theirs[name] not in (value, "")  # A layer that cannot route has no fingerprint.
    ]
    if differences:
        if served.origin.adapter and "router_fingerprint" in engine:
            differences.append("it has merged an adapter, which the engine's routers need too")
        remedy = "give both the same checkpoint and adapter, as docs/fine-tunes.md shows"
        raise ConfigError(
            f"the service holds another model ({served.model}): in layer {layer}, {'; '.join(differences)}; {remedy}"
        )
