"""Cuts a request: into waves that a service's limits admit, and a wave into parts for several hosts."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from moe_cluster.calls import Inputs, LayerInfo, Limits, converted_bytes
from moe_cluster.wire.direct import WHOLE

_PART_BYTES = 256 << 10  # A smaller request crosses one link sooner than it could be cut.
_ENVELOPE_BYTES = 4096  # that a request costs besides its rows


class Target(Protocol):
    @property
    def room(self) -> int:
        """The most tokens that this host can put in one step."""


H = TypeVar("H", bound=Target)


class Part(NamedTuple):
    inputs: Inputs
    share: int


def wave_tokens(inputs: Inputs, info: LayerInfo, limits: Limits) -> int:
    """The most tokens to have in flight. A wave takes a quarter of the queue at most, copies included."""
    tokens = max(1, len(inputs.x))
    sent = max(1, inputs.nbytes // tokens)
    held = sent + converted_bytes(inputs, info) // tokens
    by_message = (limits.max_message_bytes - _ENVELOPE_BYTES) // sent
    return max(1, min(limits.max_request_tokens, by_message, (limits.max_queued_bytes // 4 - _ENVELOPE_BYTES) // held))


def spread(inputs: Inputs, gangs: Sequence[Sequence[H]], turn: int) -> list[tuple[H, Part]]:
    """Uses the first gang, from its host number `turn`. The others help only with more than it can take in a step."""
    own, tokens = gangs[0], len(inputs.x)
    first = own[turn % len(own)]
    if tokens <= first.room and inputs.nbytes <= _PART_BYTES:
        return [(first, Part(inputs, WHOLE))]
    hosts = [own[(turn + step) % len(own)] for step in range(len(own))] + [h for gang in gangs[1:] for h in gang]
    for_links, for_steps = min(len(own), -(-inputs.nbytes // _PART_BYTES)), min(len(hosts), -(-tokens // first.room))
    count = max(1, min(tokens, max(for_links, for_steps)))

    def part(index: int) -> Part:
        share = WHOLE * (index + 1) // count - WHOLE * index // count if count <= len(own) else WHOLE
        return Part(inputs.rows(tokens * index // count, tokens * (index + 1) // count), share)

    return [(hosts[index], part(index)) for index in range(count)]
