"""The token counts that programs are compiled for."""

import math

from moe_cluster.formats import round_up
from moe_cluster.spec import MeshShape

PAIR_MULTIPLE = 16  # of num_tokens * topk
_DOUBLE_FROM = 128


def token_multiple(top_k: int, mesh: MeshShape) -> int:
    """The step between token counts that fill 16-pair tiles and give each dispatching device an equal share."""
    return math.lcm(PAIR_MULTIPLE // math.gcd(PAIR_MULTIPLE, top_k), mesh.token_shards * mesh.expert)


def bucket_ladder(top_k: int, mesh: MeshShape, max_tokens: int) -> tuple[int, ...]:
    """Ascending buckets, the last of which holds `max_tokens`.

    Small steps wait for weights rather than rows, so their rungs are 4 times apart; larger ones double.
    """
    size = token_multiple(top_k, mesh)
    largest = round_up(max_tokens, size)
    ladder = []
    while size < largest:
        ladder.append(size)
        size *= 4 if size < _DOUBLE_FROM else 2
    return (*ladder, largest)


def bucket_for(tokens: int, ladder: tuple[int, ...]) -> int:
    return next(size for size in ladder if size >= tokens)
