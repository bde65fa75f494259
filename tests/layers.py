"""Random layers and inputs for tests."""

from dataclasses import replace

import jax
import ml_dtypes
import numpy as np
import pytest

from moe_cluster.checkpoint.quantize import encode
from moe_cluster.formats import MXFP4, NVFP4, WeightFormat
from moe_cluster.kernels.tpu.tiles import TileLimits
from moe_cluster.layer import Choices, Expert, HostLayer, RouterWeights, StackedExperts, make_mesh, make_plan
from moe_cluster.spec import ExpertSpec, LayerSpec, MeshShape, Routing

DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}
FORMATS = [
    WeightFormat("float32"),
    WeightFormat("float16"),
    WeightFormat("bfloat16"),
    WeightFormat("fp8", 128),
    WeightFormat("fp8"),
    WeightFormat("int8"),
    MXFP4,
]
GROUPED_FORMATS = [
    NVFP4,
    WeightFormat("int4", 32, "bfloat16"),
    WeightFormat("int4", 64, "float16", zero_point=True),
    WeightFormat("int4", 128),
    WeightFormat("int8", 32, zero_point=True),
    WeightFormat("int4", zero_point=True),
]
PATHS = {
    "gmm_tp": Choices("gmm_tp", "gather"),
    "gmm_ep-gather": Choices("gmm_ep", "gather"),
    "gmm_ep-all_to_all": Choices("gmm_ep", "all_to_all"),
}
every_path = pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)

# These run in the interpreter off TPU, at seconds a call.
PALLAS_PATHS = {"fused_ep": Choices("fused_ep"), "gmm_ep-pallas": Choices("gmm_ep", "all_to_all", "pallas")}
and_fused_ep = pytest.mark.parametrize(
    "path", [*PATHS.values(), pytest.param(PALLAS_PATHS["fused_ep"], marks=pytest.mark.slow)], ids=[*PATHS, "fused_ep"]
)
# Small enough that a few tokens need several blocks, tiles, waves and rounds.
TINY = TileLimits(block_weights=1, tile_rows=16, wave_rows=1, buffer_rows=1)


def layer_spec(**changes):
    usual = {"hidden": 128, "num_experts": 8, "routing": Routing(2), "experts": ExpertSpec(128), "dtype": "float32"}
    return LayerSpec(**usual | changes)


def random_expert(rng, hidden, spec):
    def matrix(outputs, inputs, format):
        # Sizes vary along both axes, so that a scale taken from the wrong block shows.
        sizes = np.outer(rng.uniform(0.5, 1.5, outputs), np.repeat(rng.uniform(0.3, 2, inputs), 32)[:inputs])
        coded = encode((rng.normal(size=(outputs, inputs)) * sizes / np.sqrt(inputs)).astype(np.float32), format)
        return replace(coded, order=rng.permutation(inputs).astype(np.int32)) if format.reordered else coded

    width, formats = spec.width, spec.formats
    biases = [rng.normal(0, 0.5, size).astype(np.float32) if spec.bias else None for size in (width, width, hidden)]
    gate, up = matrix(width, hidden, formats.gate), matrix(width, hidden, formats.up)
    if not spec.gated:
        gate = biases[0] = None
    return Expert(gate, up, matrix(hidden, width, formats.down), *biases)


def random_layer(spec, seed=0):
    rng = np.random.default_rng(seed)

    def normal(wanted, scale, *shape):
        return rng.normal(0, scale, shape).astype(np.float32) if wanted else None

    router = RouterWeights(
        normal(True, spec.hidden**-0.5, spec.hidden, spec.num_experts),
        normal(spec.routing.router_bias, 0.5, spec.num_experts),
        normal(spec.routing.selection_bias, 0.3, spec.num_experts),
        normal(spec.shared_gate, spec.hidden**-0.5, spec.hidden, 1),
    )
    experts = [random_expert(rng, spec.hidden, spec.experts) for _ in range(spec.num_experts)]
    return HostLayer(router, experts, random_expert(rng, spec.hidden, spec.shared) if spec.shared else None)


def random_tokens(count, spec, seed=1):
    return np.random.default_rng(seed).normal(size=(count, spec.hidden)).astype(DTYPES[spec.dtype])


def stacked_experts(host, spec, convert, interleaved=False):
    """A layer's experts in vLLM's layout, with each array passed through `convert`."""

    def fused(get):
        pairs = [np.stack(get(expert), axis=int(interleaved)) for expert in host.experts]
        return np.stack([pair.reshape(-1, *pair.shape[2:]) for pair in pairs])

    def scale_layout(scales):
        return scales.transpose(0, 2, 1)[:, :, None]

    arrays = {
        "w13": fused(lambda e: (e.gate.values, e.up.values)),
        "w2": np.stack([e.down.values for e in host.experts]),
    }
    if spec.experts.bias:
        arrays["w13_bias"] = fused(lambda e: (e.gate_bias, e.up_bias))
        arrays["w2_bias"] = np.stack([e.down_bias for e in host.experts])
    if spec.experts.formats.gate.quantised:
        arrays["w13_scale"] = scale_layout(fused(lambda e: (e.gate.scales, e.up.scales)))
        arrays["w2_scale"] = scale_layout(np.stack([e.down.scales for e in host.experts]))
    if spec.routing.selection_bias:
        arrays["selection_bias"] = host.router_weights.selection_bias
    tensors = {name: convert(array) for name, array in arrays.items()}
    experts = spec.experts
    return StackedExperts(**tensors, interleaved=interleaved, activation=experts.activation, gates_on=experts.gates_on)


def plan_on(mesh, spec, path=Choices()):
    """`mesh` as `--mesh` spells it."""
    shape = MeshShape.parse(mesh)
    if shape.devices > jax.device_count():
        pytest.skip(f"needs {shape.devices} devices")
    return make_plan(spec, make_mesh(shape, jax.devices()[: shape.devices]), path)


def with_limits(plan, limits):
    return replace(plan, kernel=replace(plan.kernel, limits=limits))


@pytest.fixture(autouse=True)
def no_races(capfd):
    """The interpreter only prints some of its findings: a race on JAX 0.10, and a semaphore left above zero."""
    yield
    printed = capfd.readouterr().out
    assert "RACE DETECTED" not in printed, printed
    assert "non-zero count" not in printed, printed


@pytest.fixture(autouse=True, scope="module")
def quick_compiles(request):
    """These programs are tiny and run once, so nearly all their time is LLVM's. The TPU compiler is left as it is."""
    before = jax.config.read("jax_disable_most_optimizations")
    on_cpu = jax.default_backend() == "cpu" and not request.module.__name__.endswith("test_compiled")
    jax.config.update("jax_disable_most_optimizations", on_cpu)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
