"""Answers `moe-cluster plan`: whether a model fits a slice, how to lay it out there, and what to expect of it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NotRequired, TypedDict

from moe_cluster.planning import sizing
from moe_cluster.planning.chips import Chip, Slice
from moe_cluster.planning.cost import Deployment, candidate_paths
from moe_cluster.planning.feeding import Engines, Feeding, feed
from moe_cluster.planning.host_costs import MEASURED
from moe_cluster.planning.layout import expert_shards, weight_bytes
from moe_cluster.planning.rounding import why_not_on_tpu
from moe_cluster.planning.traffic import LANES
from moe_cluster.spec import Activations, LayerSpec, MeshShape


@dataclass(frozen=True)
class Question:
    specs: Sequence[LayerSpec]  # one for each layer
    tokens: int  # in the largest step
    backend: str = "auto"
    exchange: str = "auto"
    network_gbps: float = 100  # of the front-end
    spare_slots: int = 0
    engines: Engines = Engines()
    prices: Mapping[str, float] = field(default_factory=dict)  # of a chip for an hour, by chip
    activations: Activations | None = None  # counted wherever the chip and the weights allow it


@dataclass(frozen=True)
class Layout:
    deployment: Deployment
    weight_bytes: int  # of all layers, on the fullest device
    buckets: list[sizing.Bucket]
    largest_layer: int  # A move of experts, or an update, builds a layer beside the old one.

    @property
    def hbm_bytes(self) -> int:
        chip = self.deployment.slice.chip
        return chip.hbm_bytes // chip.devices

    @property
    def fits(self) -> bool:
        spare = self.largest_layer + max(bucket["buffer_bytes"] for bucket in self.buckets)
        return self.weight_bytes + spare <= sizing.USABLE_HBM * self.hbm_bytes


class PlanReport(TypedDict):
    """What `plan --json` prints. Bytes are for the fullest device, and the top-level step is the largest."""

    model: str
    tpu: str
    devices: int
    mesh: str
    layers: int
    weight_format: str
    activations: str | None
    fits: bool
    weight_bytes: int
    hbm_bytes: int
    tokens: int
    backend: str
    exchange: str
    buffer_bytes: int
    sent_bytes: int
    estimated_seconds: float
    bound: str
    recommended_mesh: str | None
    leaner_mesh: str | None
    leaner_weight_bytes: int | None
    smallest_slice: str | None
    estimated_tokens_per_second: float
    network_gbps: float
    network_tokens_per_second: float
    front_end_step_seconds: float
    front_end_tokens_per_second: float
    hosts: int
    machine_type: str
    host_gbps: float
    host_vcpus: int
    engine_batch: int
    round_trip_seconds: float
    fed: Feeding
    fed_with_fp8_rows: Feeding
    fed_with_tls: Feeding
    price_per_million_tokens: float | None
    buckets: list[sizing.Bucket]
    temp_bytes: NotRequired[int]


def lay_out(question: Question, slice: Slice, mesh: MeshShape) -> Layout:
    deployment = Deployment(question.specs[0], slice, sizing.check_mesh(mesh, slice), question.activations)
    paths = candidate_paths(question.backend, question.exchange, mesh, on_tpu=True)
    counts = Counter(question.specs)
    sizes = {spec: weight_bytes(spec, paths[0].backend, mesh, LANES, question.spare_slots) for spec in counts}
    weights = sum(layers * sizes[spec] for spec, layers in counts.items())
    return Layout(deployment, weights, sizing.buckets(deployment, paths, question.tokens), max(sizes.values()))


def layouts(question: Question, slice: Slice) -> list[Layout]:
    """On each mesh that is worth trying, the default first."""
    meshes = sizing.meshes(question.specs[0], slice)
    return [lay_out(question, slice, mesh) for mesh in meshes if question.backend != "fused_ep" or mesh.model == 1]


def best_layout(question: Question, slice: Slice) -> Layout | None:
    """The quickest at the largest step among the meshes that fit, unless the default is within a tenth of it."""
    fitting = [layout for layout in layouts(question, slice) if layout.fits]
    seconds = [layout.buckets[-1]["estimated_seconds"] for layout in fitting]
    return fitting[0 if seconds[0] <= 1.1 * min(seconds) else seconds.index(min(seconds))] if fitting else None


def leaner_layout(question: Question, layout: Layout) -> Layout | None:
    """Where the experts do not divide evenly: the mesh that holds the least, if that is a tenth less than `layout`."""
    slice, mesh = layout.deployment.slice, layout.deployment.mesh
    shards = expert_shards(layout.buckets[-1]["backend"], mesh)  # type: ignore[arg-type]
    if question.backend == "fused_ep" or all(spec.num_experts % shards == 0 for spec in question.specs):
        return None
    others = (lay_out(question, slice, other) for other in sizing.meshes(question.specs[0], slice) if other.data == 1)
    leanest = min(others, key=lambda other: other.weight_bytes)
    return leanest if leanest.weight_bytes <= 0.9 * layout.weight_bytes else None


def smallest_layout(question: Question, chip: Chip) -> Layout | None:
    return next(filter(None, (best_layout(question, slice) for slice in chip.slices())), None)


def why_exact(question: Question, chip: Chip) -> str | None:
    """Why this chip would round no layer's activations, although that was asked for."""
    asked = question.activations
    reasons = [asked and why_not_on_tpu(asked, spec.experts.used_formats, chip) for spec in question.specs]
    return reasons[0] if all(reasons) else None


def report(model: str, question: Question, layout: Layout) -> PlanReport:
    spec, slice, layers = layout.deployment.spec, layout.deployment.slice, len(question.specs)
    step, best = layout.buckets[-1], best_layout(question, slice)
    leaner = leaner_layout(question, layout)
    smallest, engines = smallest_layout(question, slice.chip), question.engines
    fed, fed_fp8, fed_tls = (
        feed(layout.deployment, layout.buckets, layers, one)
        for one in (replace(engines, rows="plain"), replace(engines, rows="fp8"), replace(engines, rows="tls"))
    )
    price = question.prices.get(slice.chip.name) if layout.fits else None
    # A gRPC client's row crosses the front-end's link twice in each direction: from the client to a host, and back.
    network_rows = question.network_gbps * 1e9 / 8 / (2 * sizing.row_bytes(spec))
    front_end = MEASURED.front_end.of(step["tokens"] / engines.batch, step["tokens"] * sizing.row_bytes(spec))
    return {
        "model": model,
        "tpu": str(slice),
        "devices": slice.devices,
        "mesh": str(layout.deployment.mesh),
        "layers": layers,
        "weight_format": ", ".join(dict.fromkeys(str(spec.experts.formats) for spec in question.specs)),
        "activations": question.activations if not why_exact(question, slice.chip) else None,
        "fits": layout.fits,
        "weight_bytes": layout.weight_bytes,
        "hbm_bytes": layout.hbm_bytes,
        **step,
        "recommended_mesh": str(best.deployment.mesh) if best else None,
        "leaner_mesh": str(leaner.deployment.mesh) if leaner else None,
        "leaner_weight_bytes": leaner.weight_bytes if leaner else None,
        "smallest_slice": str(smallest.deployment.slice) if smallest else None,
        "estimated_tokens_per_second": step["tokens"] / (step["estimated_seconds"] * layers),
        "network_gbps": question.network_gbps,
        "network_tokens_per_second": network_rows / layers,
        "front_end_step_seconds": front_end,
        "front_end_tokens_per_second": step["tokens"] / (front_end * layers),
        "hosts": slice.hosts,
        "machine_type": slice.machine.name,
        "host_gbps": slice.machine.gbps,
        "host_vcpus": slice.machine.vcpus,
        "engine_batch": engines.batch,
        "round_trip_seconds": engines.round_trip_seconds,
        "fed": fed,
        "fed_with_fp8_rows": fed_fp8,
        "fed_with_tls": fed_tls,
        "price_per_million_tokens": None if price is None else price * fed["chip_hours_per_million"],
        "buckets": layout.buckets,
    }
