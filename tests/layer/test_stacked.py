"""Weights that the caller holds: `StackedExperts` of JAX arrays, and `fused_moe`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from moe_cluster import ConfigError, GradientError, InvalidArgumentError
from moe_cluster.formats import MXFP4, WeightFormat, unpack_nibbles
from moe_cluster.layer import Choices, StackedExperts, fused_moe, make_mesh, shard_weights
from moe_cluster.spec import Activation, ExpertSpec, Formats, MeshShape, Routing
from tests import reference
from tests.kernels.test_contract import needs_triton
from tests.layers import layer_spec, random_layer, random_tokens, stacked_experts

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
FLOAT32, INT4 = WeightFormat("float32"), WeightFormat("int4", 32)
FORMATS = [
    WeightFormat("bfloat16"),
    WeightFormat("float16"),
    WeightFormat("fp8", 32),
    WeightFormat("int8"),
    MXFP4,
    INT4,
]


def layer_in(format, experts=8, width=96, renormalize=False, dtype="float32", **options):
    """Two shards of that width do not fall on its scale blocks."""
    expert = ExpertSpec(width, formats=Formats.all(format), **{"bias": True} | options)
    spec = layer_spec(num_experts=experts, experts=expert, routing=Routing(3, renormalize=renormalize), dtype=dtype)
    host = random_layer(spec)
    stacked = stacked_experts(host, spec, np.asarray)
    if format == INT4:  # as JAX engines hold it, with one value to an item

        def spread(pairs):
            codes = unpack_nibbles(pairs.reshape(-1, pairs.shape[-1])).astype(np.int8)
            return ((codes ^ 8) - 8).astype(ml_dtypes.int4).reshape(*pairs.shape[:2], -1)

        stacked = replace(stacked, w13=spread(stacked.w13), w2=spread(stacked.w2))
    return spec, host, stacked


def inputs(spec, tokens):
    return random_tokens(tokens, spec), np.random.default_rng(2).normal(size=(tokens, spec.num_experts)).astype("f")


def engine_mesh(*sizes, names=("data", "model"), kind=AxisType.Auto):
    return Mesh(np.reshape(jax.devices()[: np.prod(sizes)], sizes), names, axis_types=(kind,) * len(sizes))


def call(stacked, spec, x, logits, mesh, use_ep):
    biases = (None if bias is None else bias[:, None] for bias in (stacked.w13_bias, stacked.w2_bias))
    weights = stacked.w13, stacked.w2, stacked.w13_scale, stacked.w2_scale, *biases
    routing = spec.routing
    return fused_moe(
        x, *weights, logits, routing.top_k, routing.renormalize, mesh, use_ep, spec.experts.activation.name
    )


@pytest.mark.parametrize("kernel", ["cpu", "xla", "pallas", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_devices_pack_what_the_host_packs(format, kernel):
    spec, host, stacked = layer_in(format, experts=3)
    mesh = make_mesh(MeshShape(model=2), jax.devices()[:2])
    on_devices = jax.tree.map(jnp.asarray, stacked)
    with jax.transfer_guard_device_to_host("disallow"):
        sharded = on_devices.shard(spec.routing, mesh, choices=Choices(kernel=kernel), dtype="float32")
    ours, theirs = sharded.weights.experts, shard_weights(host, sharded.plan).experts
    for packed, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (packed.dtype, packed.shape) == (expected.dtype, expected.shape)
        assert packed.sharding.is_equivalent_to(expected.sharding, packed.ndim)
        assert np.asarray(packed).tobytes() == np.asarray(expected).tobytes()


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_experts_are_an_argument_of_a_jitted_function(convert, kind):
    spec, host, stacked = layer_in(INT4, experts=5)
    mesh = engine_mesh(1, 2, 1, 2, names=("data", "attn_dp", "expert", "model"), kind=kind)
    sharded = jax.tree.map(convert, stacked).shard(spec.routing, mesh, dtype="float32")
    x, logits = inputs(spec, 7)
    y = jax.jit(lambda experts, x, logits: experts(x, logits))(sharded, x, logits)
    assert reference.row_error(y, reference.layer(x, host, spec, logits)) < 1e-4
    with pytest.raises(ConfigError, match="no router"):
        sharded(x, None)


@pytest.mark.parametrize("use_ep", [True, False])
@pytest.mark.parametrize(
    ("format", "mesh", "tokens", "options"),
    [
        (FLOAT32, (1, 1), 1, {"experts": 64, "width": 16, "bias": False}),
        (FLOAT32, (2, 2), 5, {"experts": 7, "renormalize": True}),
        (WeightFormat("bfloat16"), (1, 4), 33, {"dtype": "bfloat16"}),
        (WeightFormat("fp8", 32), (2, 2), 16, {}),
        (WeightFormat("int8"), (1, 2), 3, {"activation": Activation("gelu")}),
        (MXFP4, (1, 4), 2, {"activation": Activation("swigluoai")}),
        (INT4, (1, 2), 2, {"experts": 128, "width": 32}),
    ],
    ids=str,
)
def test_fused_moe_gives_the_references_answer(format, mesh, tokens, options, use_ep):
    spec, host, stacked = layer_in(format, **options)
    x, logits = inputs(spec, tokens)
    y = call(stacked, spec, x, logits, engine_mesh(*mesh), use_ep)
    assert y.dtype == x.dtype
    tolerance = 2e-2 if spec.dtype == "bfloat16" else 1e-4
    assert reference.row_error(y, reference.layer(x, host, spec, logits)) < tolerance


@pytest.mark.parametrize("use_ep", [True, False])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_fused_moe_takes_weights_as_an_engine_has_sharded_them(kind, use_ep):
    spec, host, stacked = layer_in(FLOAT32, width=128)
    mesh = engine_mesh(2, 2, kind=kind)

    def put(array, *axes):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))

    w13 = put(stacked.w13, "model") if use_ep else put(stacked.w13, None, "model")
    w2 = put(stacked.w2, "model") if use_ep else put(stacked.w2, None, None, "model")
    x, logits = inputs(spec, 6)

    @jax.jit
    def step(stacked, x, logits):
        return jax.lax.scan(lambda x, _: (call(stacked, spec, x, logits, mesh, use_ep), None), x, length=1)[0]

    with jax.set_mesh(mesh):
        y = step(replace(stacked, w13=w13, w2=w2), put(x, "data"), put(logits, "data"))
    assert reference.row_error(y, reference.layer(x, host, spec, logits)) < 1e-4


def test_four_bit_floats_with_float_scales():
    rng, mesh = np.random.default_rng(0), engine_mesh(2, names=("x",))
    w13, w2 = (rng.normal(0, 2, shape).astype(ml_dtypes.float4_e2m1fn) for shape in ((4, 64, 128), (4, 128, 32)))
    scales = [rng.uniform(0.02, 0.1, (4, 2, 1, outputs)).astype("f") for outputs in (64, 128)]
    spec = layer_spec(num_experts=4)
    x, logits = inputs(spec, 3)
    decoded = (
        w.astype("f") * np.repeat(scale[:, :, 0].swapaxes(1, 2), w.shape[2] // 2, 2)
        for w, scale in zip((w13, w2), scales, strict=True)
    )
    y = call(StackedExperts(w13, w2, None, None, *scales), spec, x, logits, mesh, True)
    assert reference.row_error(y, np.asarray(call(StackedExperts(*decoded), spec, x, logits, mesh, True))) < 1e-4


def test_fused_moe_names_what_is_wrong():
    spec, _, stacked = layer_in(WeightFormat("int8"))
    mesh, (x, logits) = engine_mesh(1, 1), inputs(spec, 2)
    assert call(stacked, spec, x[:0], logits[:0], mesh, True).shape == (0, spec.hidden)
    for changes, message in (
        ({"w13": stacked.w13[:, :, :64]}, r"must be \[8, 192, 128\] to match w2"),
        ({"w2_scale": None}, "needs w2_scale"),
        ({"w2_bias": stacked.w2_bias[:, None]}, r"w2_bias must be \[experts, 1, out\]"),
    ):
        with pytest.raises(ConfigError, match=message):
            call(replace(stacked, **changes), spec, x, logits, mesh, True)
    with pytest.raises(InvalidArgumentError, match="routing: expected shape"):
        call(stacked, spec, x, logits[:1], mesh, True)
    with pytest.raises(GradientError):
        jax.grad(lambda x: call(stacked, spec, x, logits, mesh, True).sum())(x)
