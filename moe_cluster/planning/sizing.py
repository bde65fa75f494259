"""Sizes a model for a slice, from its specs alone. Every time in it is an estimate."""

from collections.abc import Sequence
from typing import TypedDict

from moe_cluster.errors import ConfigError
from moe_cluster.planning.buckets import bucket_ladder
from moe_cluster.planning.chips import Slice
from moe_cluster.planning.cost import Deployment, Path, estimate
from moe_cluster.planning.layout import expert_shards
from moe_cluster.planning.traffic import all_to_all_buffers, sent_bytes
from moe_cluster.spec import LayerSpec, MeshShape

USABLE_HBM = 0.95  # the runtime and the programs take the rest


class Bucket(TypedDict):
    """One layer's step, on the fullest device."""

    tokens: int
    backend: str
    exchange: str
    buffer_bytes: int
    sent_bytes: int
    estimated_seconds: float
    bound: str


def check_mesh(mesh: MeshShape, slice: Slice) -> MeshShape:
    if mesh.devices != slice.devices:
        raise ConfigError(f"the mesh {mesh} has {mesh.devices} devices, but {slice} has {slice.devices}")
    return mesh


def buckets(deployment: Deployment, paths: Sequence[Path], max_tokens: int) -> list[Bucket]:
    """Each with the best of `paths`."""
    spec, mesh, found = deployment.spec, deployment.mesh, []
    for tokens in bucket_ladder(spec.routing.top_k, mesh, max_tokens):
        cost, path = min(
            ((estimate(deployment, path, tokens), path) for path in paths), key=lambda pair: pair[0].seconds
        )
        bucket = Bucket(
            tokens=tokens,
            backend=path.backend,
            exchange=path.exchange,
            buffer_bytes=buffer_bytes(spec, path, mesh, tokens),
            sent_bytes=sent_bytes(spec, *path, mesh, tokens),
            estimated_seconds=cost.seconds,
            bound=cost.bound,
        )
        found.append(bucket)
    return found


def buffer_bytes(spec: LayerSpec, path: Path, mesh: MeshShape, tokens: int) -> int:
    """The rows that a step holds on their way out and back. `--compile` gives the compiler's own figure."""
    own = tokens // mesh.token_shards
    rows = own * mesh.attn_dp
    if path.exchange == "all_to_all":
        held = all_to_all_buffers(
            own // mesh.expert, spec.num_experts, spec.routing.top_k, expert_shards(path.backend, mesh)
        )
        rows = held.send + held.receive
    return 2 * (rows + own) * row_bytes(spec)


def row_bytes(spec: LayerSpec) -> int:
    return spec.hidden * (4 if spec.dtype == "float32" else 2)


def meshes(spec: LayerSpec, slice: Slice) -> list[MeshShape]:
    """The default first, then meshes that spread tokens as widely as they can, with data groups or split widths."""
    divisors = [n for n in range(1, slice.devices + 1) if slice.devices % n == 0]
    found = [MeshShape.default(slice.devices, spec.num_experts)]
    for data in divisors:
        for model in (n for n in divisors if slice.devices // data % n == 0):
            attn_dp = slice.devices // data // model
            if attn_dp <= spec.num_experts and (model == 1 or spec.experts.width // model >= 128):
                found.append(MeshShape(data, attn_dp, 1, model))
    return list(dict.fromkeys(found))
