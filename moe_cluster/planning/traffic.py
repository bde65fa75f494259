"""What the exchanges send between devices, and the buffers that they get."""

import math
from dataclasses import dataclass

from moe_cluster.formats import round_up
from moe_cluster.planning.buckets import token_multiple
from moe_cluster.planning.layout import choose_path
from moe_cluster.spec import LayerSpec, MeshShape

LANES = 128  # of a TPU register, which has 8 sublanes
_SLACK = 1.125  # over the balanced load, before a step needs a second round
_SEND_SLACK = 1.03
_SMALL_BUFFER_ROWS = 256  # up to here the worst case is cheaper than the loop over rounds


def devices_per_token(num_experts: int, top_k: int, devices: int) -> float:
    """The distinct devices that a token needs under uniform routing, if each holds as many experts as the fullest."""
    return min(top_k, devices * _chance_of_need(math.ceil(num_experts / devices), num_experts, top_k))


def _chance_of_need(held: int, num_experts: int, top_k: int) -> float:
    return 1 - math.comb(num_experts - held, top_k) / math.comb(num_experts, top_k)


def sent_bytes(spec: LayerSpec, backend: str, exchange: str, mesh: MeshShape, tokens: int) -> int:
    """What the fullest TPU device sends for one layer's dispatch and combine, when any experts are as likely as any.

    `tokens` is the whole step's, and is padded as the layer pads it. Hops are not counted, and a collective counts
    as the least that it can send.
    """
    _, exchange = choose_path(backend, exchange, mesh)
    own = round_up(tokens, token_multiple(spec.routing.top_k, mesh)) // mesh.token_shards
    itemsize = 4 if spec.dtype == "float32" else 2
    hidden = spec.expert_hidden
    row, tiled_row, route = itemsize * hidden, itemsize * padded_hidden(hidden), 8 * spec.routing.top_k

    def all_reduce(devices: int) -> float:
        return 2 * (devices - 1) / devices * row

    if exchange == "gather":
        return round(own * ((mesh.attn_dp - 1) * (2 * tiled_row + route) + all_reduce(mesh.expert * mesh.model)))
    devices = mesh.attn_dp * mesh.expert
    exchanged = _rows_per_token(spec, devices) * tiled_row + (devices - 1) * route
    return round(own // mesh.expert * (exchanged + all_reduce(mesh.model) + (mesh.expert - 1) * row))


def _rows_per_token(spec: LayerSpec, devices: int) -> float:
    """That the fullest device sends in an all-to-all, for each token of its own: theirs out, and its answers back."""
    fewest, fuller = divmod(spec.num_experts, devices)
    chances = [_chance_of_need(fewest + (n < fuller), spec.num_experts, spec.routing.top_k) for n in range(devices)]
    return sum(chances[1:]) + (devices - 1) * chances[0]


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


def fused_buffers(tokens: int, num_experts: int, top_k: int, devices: int, cheap_rows: int) -> Buffers:
    """The same for `fused_ep`, whose inbox also holds the running sum of each row with several experts there."""
    worst_send, worst_receive = tokens * min(top_k, devices), tokens * devices * min(top_k, 2)
    rows = tokens * devices_per_token(num_experts, top_k, devices)
    here = math.ceil(num_experts / devices)
    alone = tokens * devices * here * math.comb(num_experts - here, top_k - 1) / math.comb(num_experts, top_k)
    places = max(2 * rows - alone, rows)
    # Skew moves rows between receivers, but can only gather a sender's tokens onto fewer devices.
    send = math.ceil(_SEND_SLACK * rows + 3 * math.sqrt(tokens))
    receive = math.ceil(_SLACK * places + 3 * math.sqrt(places))
    # A round covers at least one token of every device.
    send, receive = max(send, top_k, cheap_rows), max(receive, 2 * devices, cheap_rows)
    return Buffers(min(send, worst_send), min(receive, worst_receive), send >= worst_send and receive >= worst_receive)


def padded_hidden(hidden: int) -> int:
    """The length of a row that fills whole TPU tiles, as the Pallas kernels' DMAs need."""
    return round_up(hidden, 8 * LANES)
