"""The matrix: every path for every chip, published layer and bucket, and the variants that no published layer has."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace

import jax
from jax.sharding import Mesh

from benchmarks.tpu.lowering import LoweredLayer, lower_layer, stand_in_mesh
from benchmarks.tpu.models import MODELS, in_format
from moe_cluster.formats import MXFP4, NVFP4, WeightFormat
from moe_cluster.layer import Choices, Plan, make_mesh, make_plan
from moe_cluster.layer.offline import CompiledLayer, absent_devices, compile_layer
from moe_cluster.planning.chips import CHIPS, Slice
from moe_cluster.spec import Activation, ComputeDtype, ExpertSpec, Formats, Latent, LayerSpec, MeshShape, Routing

SLICES = {"v5e": "4x4", "v5p": "2x2x4", "v6e": "4x4", "v7x": "2x2x2"}  # 16 devices each
PATHS = {
    "fused_ep": Choices("fused_ep"),
    "gmm_ep-all_to_all": Choices("gmm_ep", "all_to_all"),
    "gmm_tp": Choices("gmm_tp"),
    "gmm_ep-gather": Choices("gmm_ep", "gather"),
}
BUCKETS = (128, 2048)  # decode and prefill


@dataclass(frozen=True)
class Case:
    chip: str
    topology: str
    model: str  # a name for `spec`
    spec: LayerSpec
    path: str
    tokens: int
    choices: Choices = Choices()  # all but the backend and the exchange, which `path` gives
    spare_slots: int = 0

    @property
    def words(self) -> tuple[str, ...]:
        chosen = {f.name: value for f in fields(Choices) if (value := getattr(self.choices, f.name)) != f.default}
        chosen |= {"spare_slots": self.spare_slots} if self.spare_slots else {}
        options = (name if value is True else f"{name}={value}" for name, value in chosen.items())
        element = self.spec.experts.formats.gate.element
        return self.chip, self.topology, self.model, element, self.path, str(self.tokens), *options

    def __str__(self) -> str:
        return " ".join(self.words)

    @property
    def mesh_shape(self) -> MeshShape:
        return _mesh_shape(self.spec, self.path, Slice.parse(f"{self.chip}:{self.topology}").devices)

    def lower(self) -> LoweredLayer:
        return lower_layer(self.plan(), self.tokens)

    def compile(self) -> CompiledLayer:
        """Needs libtpu."""
        mesh = make_mesh(self.mesh_shape, absent_devices(self.chip, self.topology))
        return compile_layer(self.plan(mesh), self.tokens)

    def plan(self, mesh: Mesh | None = None) -> Plan:
        """On `mesh`, or on stand-ins for the case's chips."""
        choices = replace(self.choices, backend=PATHS[self.path].backend, exchange=PATHS[self.path].exchange)
        mesh = stand_in_mesh(self.chip, self.mesh_shape) if mesh is None else mesh
        return make_plan(self.spec, mesh, choices, spare_slots=self.spare_slots)


def published() -> Iterator[Case]:
    layers = [
        (model, spec) for model, shipped in MODELS.items() for spec in dict.fromkeys((shipped, in_format(shipped)))
    ]
    for path, tokens, (chip, topology), layer in itertools.product(PATHS, BUCKETS, SLICES.items(), layers):
        yield Case(chip, topology, *layer, path, tokens)
    for path in ("fused_ep", "gmm_ep-all_to_all"):
        yield Case("v6e", "16x16", "DeepSeek-V3", MODELS["DeepSeek-V3"], path, 8192)


def variants() -> Iterator[Case]:
    """A new format or option gets a line here, and then `make tpu-record`. CI lowers all of these."""

    def odd(dtype: ComputeDtype, *formats: WeightFormat) -> LayerSpec:
        experts = ExpertSpec(288, Activation("gelu"), bias=True, gates_on="input", formats=Formats(*formats))
        return LayerSpec(300, 8, Routing(2), experts, dtype=dtype)

    halves = odd("bfloat16", WeightFormat("float16"), WeightFormat("int8"), WeightFormat("fp8", 32))
    singles = odd("float32", MXFP4, WeightFormat("float32"), WeightFormat("fp8"))
    granite = MODELS["granite"]
    yield Case("v5e", "4x4", "odd-bfloat16", halves, "gmm_tp", 128)
    yield Case("v7x", "2x2x2", "odd-float32", singles, "gmm_ep-gather", 128)
    ungated = ExpertSpec(2688, Activation("relu2"), formats=Formats.all(NVFP4), gated=False)
    latent = LayerSpec(4096, 512, Routing(22, "sigmoid"), ungated, latent=Latent(1024))
    yield Case("v6e", "4x4", "Nemotron-3-Super", latent, "fused_ep", 128)
    clamped = ExpertSpec(2048, Activation("clamp_silu"), formats=Formats.all(WeightFormat("int4", 32, "bfloat16")))
    yield Case("v7x", "2x2x2", "clamped", LayerSpec(4096, 256, Routing(6, "sqrtsoftplus"), clamped), "gmm_tp", 128)
    asymmetric = WeightFormat("int4", 128, "float16", zero_point=True), WeightFormat("int8", 32, zero_point=True)
    narrow = WeightFormat("int4", 32, "float16", zero_point=True)
    capped = ExpertSpec(288, Activation("softcap"), formats=Formats(*asymmetric, narrow))
    yield Case("v5e", "4x4", "zero-points", LayerSpec(384, 8, Routing(2, "sparsemixer"), capped), "gmm_ep-gather", 128)
    yield Case("v5e", "4x4", "granite", granite, "gmm_ep-all_to_all", 128, Choices(fp8_dispatch=True))
    yield Case("v6e", "4x4", "granite", granite, "gmm_ep-gather", 128, Choices(deterministic=True))
    yield Case("v6e", "2x4", "granite", granite, "fused_ep", 1024, spare_slots=1)  # an odd number of slots
    yield Case("v6e", "2x4", "granite", granite, "gmm_ep-all_to_all", 1024, spare_slots=1)
    whole = Formats.all(WeightFormat("int8"))
    grouped = WeightFormat("int4", 256, "float16", zero_point=True)
    wide_int4 = Formats(grouped, grouped, WeightFormat("int4"))
    for chip, path, formats in (
        ("v5e", "fused_ep", whole),
        ("v5p", "gmm_tp", whole),
        ("v6e", "gmm_ep-all_to_all", whole),
        ("v6e", "fused_ep", wide_int4),
        ("v7x", "fused_ep", Formats.all(WeightFormat("fp8"))),
        ("v7x", "gmm_ep-gather", wide_int4),
    ):
        spec = replace(granite, experts=replace(granite.experts, formats=formats))
        yield Case(chip, SLICES[chip], "rounded", spec, path, 128, Choices(activations=CHIPS[chip].fast_type))


def every_case() -> list[Case]:
    return [*published(), *variants()]


def find(name: str, cases: Iterable[Case]) -> Case:
    """The one case that has all the words of `name`."""
    (case,) = (case for case in cases if set(name.split()) <= set(case.words))
    return case


def plan_for(spec: LayerSpec, path: str, devices: Sequence[jax.Device]) -> Plan:
    """A path's plan on real devices."""
    return make_plan(spec, make_mesh(_mesh_shape(spec, path, len(devices)), devices), PATHS[path])


def _mesh_shape(spec: LayerSpec, path: str, devices: int) -> MeshShape:
    """The default, except that `fused_ep` cannot put spare devices on `model`, and copies the layer instead."""
    shape = MeshShape.default(devices, spec.num_experts)
    return replace(shape, data=shape.model, model=1) if path == "fused_ep" else shape
