"""How many rows the all-to-all exchange moves, and the buffers that it gets."""

import math
from dataclasses import dataclass

from moe_cluster.formats import round_up

_SLACK = 1.125  # over the balanced load, before a step needs a second round
_SMALL_BUFFER_ROWS = 256  # up to here the worst case is cheaper than the loop over rounds


def devices_per_token(num_experts: int, top_k: int, devices: int) -> float:
    """The distinct devices that a token needs under uniform routing, if each holds as many experts as the fullest."""
    elsewhere = num_experts - math.ceil(num_experts / devices)
    return min(top_k, devices * (1 - math.comb(elsewhere, top_k) / math.comb(num_experts, top_k)))


@dataclass(frozen=True)
class Buffers:
    """Rows that one device can send and receive in one round."""

    send: int
    receive: int
    one_round: bool  # they hold the worst case


def all_to_all_buffers(tokens: int, num_experts: int, top_k: int, devices: int) -> Buffers:
    """For `tokens` dispatched by each of `devices`."""
    worst_send, worst_receive = tokens * min(top_k, devices), tokens * devices
    balanced = tokens * devices_per_token(num_experts, top_k, devices)
    # Rounding each peer's rows to whole rounds costs up to one row per peer.
    rows = round_up(math.ceil(_SLACK * balanced + 3 * math.sqrt(balanced)) + devices, 16)
    if worst_receive <= max(rows, _SMALL_BUFFER_ROWS):
        return Buffers(worst_send, worst_receive, one_round=True)
    return Buffers(min(rows, worst_send), rows, one_round=False)
