"""Cuts a request: into waves that a service's limits admit, and a wave into parts for several hosts."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from moe_cluster.calls import Inputs, Limits, converted_bytes
from moe_cluster.planning.parts import count_parts
from moe_cluster.wire.direct import WHOLE

H = TypeVar("H")

_ENVELOPE_BYTES = 4096  # that a request costs besides its rows


class Part(NamedTuple):
    inputs: Inputs
    share: int = WHOLE
    first_token: int = 0


class Rotation(Generic[H]):
    """The hosts of one gang, which take parts in turn."""

    def __init__(self, hosts: Sequence[H], room: int, first: int = 0) -> None:
        """`room` is the most tokens that one of them can put in a step."""
        self.hosts = hosts
        self.room = room
        self._turn = first

    def next(self) -> H:
        self._turn = turn = self._turn + 1
        return self.hosts[turn % len(self.hosts)]


def queued_bytes(inputs: Inputs) -> int:
    """What a service counts against `max_queued_bytes`, or a little more."""
    return inputs.nbytes + converted_bytes(inputs) + _ENVELOPE_BYTES


def wave_tokens(inputs: Inputs, limits: Limits) -> int:
    """The most tokens in one request. It takes a quarter of the queue at most."""
    room = min(limits.max_message_bytes, limits.max_queued_bytes // 4) - _ENVELOPE_BYTES
    row = (queued_bytes(inputs) - _ENVELOPE_BYTES) // max(1, len(inputs.x))
    return max(1, min(limits.max_request_tokens, room // max(1, row)))


def parts_for(inputs: Inputs, gangs: Sequence[Rotation[H]]) -> int:
    own, all_hosts = gangs[0], sum([len(gang.hosts) for gang in gangs])
    return count_parts(len(inputs.x), inputs.nbytes, own.room, len(own.hosts), all_hosts)


def spread(inputs: Inputs, gangs: Sequence[Rotation[H]]) -> list[tuple[H, Part]]:
    """Uses the first gang. The others help only with more than it can take in a step."""
    count, tokens = parts_for(inputs, gangs), len(inputs.x)
    if count == 1:
        return [(gangs[0].next(), Part(inputs))]
    takers = [gang for gang in gangs for _ in gang.hosts][:count]
    is_one_step = count <= len(gangs[0].hosts)

    def part(index: int) -> Part:
        start, stop = tokens * index // count, tokens * (index + 1) // count
        share = WHOLE * (index + 1) // count - WHOLE * index // count if is_one_step else WHOLE
        return Part(inputs.rows(start, stop), share, start)

    return [(gang.next(), part(index)) for index, gang in enumerate(takers)]
