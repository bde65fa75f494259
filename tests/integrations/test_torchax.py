"""The sharded layer inside torchax programs, against the plain reference and against transformers."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from jax.sharding import Mesh, PartitionSpec

import moe_cluster
from moe_cluster import ConfigError, GradientError, InvalidArgumentError
from moe_cluster.formats import MXFP4, WeightFormat
from moe_cluster.integrations.torchax import ShardedMoE, StackedExperts, place, shard_model
from moe_cluster.integrations.torchax.compat import torchax
from moe_cluster.integrations.transformers import from_pretrained
from moe_cluster.layer import Choices, make_mesh
from moe_cluster.layer import stacked as layer_module
from moe_cluster.spec import Activation, ExpertSpec, Formats, MeshRoles, MeshShape, Routing
from tests import reference
from tests.checkpoints import GRANITE, tiny_model, write_tiny, write_tokenizer
from tests.layers import layer_spec, random_layer, random_tokens, stacked_experts
from tests.service import Service

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
DOCS = Path(__file__).parents[2] / "docs" / "torchax.md"
TOKENS = 8


def mesh_of(text):
    shape = MeshShape.parse(text)
    return make_mesh(shape, jax.devices()[: shape.devices])


def as_torch(array):
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(np.ascontiguousarray(array).view(f"int{8 * array.itemsize}")).view(dtype)


def stack(host, spec, interleaved=False):
    return stacked_experts(host, spec, as_torch, interleaved)


def inputs(spec, host):
    x = random_tokens(TOKENS, spec)
    logits = np.random.default_rng(2).normal(size=(TOKENS, spec.num_experts)).astype(np.float32)
    return as_torch(x), as_torch(logits), reference.layer(x, host, spec, logits)


def error(y, expected):
    return reference.row_error(y.jax(), expected)


def spec_in(format, routing=Routing(2), dtype="float32", **experts):
    return layer_spec(experts=ExpertSpec(256, formats=Formats.all(format), **experts), routing=routing, dtype=dtype)


FLOAT32 = WeightFormat("float32")
GPT_OSS = {
    "routing": Routing(2, select_first=True, router_bias=True),
    "activation": Activation("swigluoai"),
    "bias": True,
}
DEEPSEEK = Routing(2, "sigmoid", renormalize=True, scale=2.5, selection_bias=True, groups=4, top_groups=2)
CASES = {
    "bfloat16": spec_in(WeightFormat("bfloat16"), dtype="bfloat16"),
    "interleaved": spec_in(FLOAT32, **GPT_OSS),
    "interleaved-mxfp4": spec_in(MXFP4, dtype="bfloat16", **GPT_OSS),
    "fp8-blocks-with-routed-scale": spec_in(WeightFormat("fp8", 64), DEEPSEEK),
    "int8-channels-with-biases": spec_in(WeightFormat("int8"), bias=True),
    "gates-on-input": spec_in(FLOAT32, Routing(1, "sigmoid", select_first=True), gates_on="input"),
}


@pytest.fixture(scope="module")
def plain():
    """On a mesh with a caller's own axis names."""
    spec, mesh = spec_in(FLOAT32), Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))
    host, roles = random_layer(spec), MeshRoles(data=(), attn_dp=("x",), expert=(), model=("y",))
    return ShardedMoE(stack(host, spec), spec.routing, mesh, roles=roles), mesh, *inputs(spec, host)


@pytest.mark.parametrize("case", CASES)
def test_weights_in_vllms_layout_give_the_references_answer(case):
    spec, mesh = CASES[case], mesh_of("attn_dp=2,model=2")
    host = random_layer(spec)
    x, logits, expected = inputs(spec, host)
    with torchax.default_env():
        experts = stack(host, spec, interleaved="interleaved" in case)
        layer = ShardedMoE(experts, spec.routing, mesh, choices=Choices(exchange="gather"), dtype=spec.dtype)
        y = layer(place(x, mesh), place(logits, mesh))
    assert y.dtype == x.dtype
    assert error(y, expected) < reference.TOLERANCE[spec.dtype]


def test_a_call_copies_nothing(plain, monkeypatch):
    layer, mesh, x, logits, expected = plain
    seen, moe = {}, layer_module.moe

    def watched(x, weights, plan, routing):
        seen.update(x=x, logits=routing, weights=jax.tree.leaves(weights), y=moe(x, weights, plan, routing))
        return seen["y"]

    monkeypatch.setattr(layer_module, "moe", watched)
    x, logits = place(x, mesh, PartitionSpec("x")), place(logits, mesh, PartitionSpec("x"))
    y = layer(hidden_states=x, router_logits=logits)
    assert seen["x"] is x.jax() and seen["logits"] is logits.jax() and seen["y"] is y.jax()
    assert all(leaf is buffer.jax() for leaf, buffer in zip(seen["weights"], layer.buffers(), strict=True))
    assert y.jax().sharding.spec == PartitionSpec("x")
    assert error(y, expected) < 1e-4


def test_a_gradient_is_refused_when_it_is_asked_for(plain):
    layer, mesh, x, logits, expected = plain
    x, logits = place(x, mesh), place(logits, mesh)
    with torchax.default_env():
        with pytest.raises(GradientError):
            torchax.interop.jax_value_and_grad(lambda x: layer(x, logits).sum())(x)
        y = layer(x, logits.requires_grad_())
        assert error(y, expected) < 1e-4
        with pytest.raises(GradientError):
            (y.sum() + logits.sum()).backward()


def test_each_device_holds_a_quarter_of_the_experts(plain):
    largest = max((buffer.jax() for buffer in plain[0].buffers()), key=lambda array: array.size)
    assert [shard.data.size * 4 for shard in largest.addressable_shards] == [largest.size] * 4


def test_under_jit_the_weights_are_arguments(plain):
    layer, mesh, x, logits, expected = plain

    def program(weights, x, logits):
        return torch.func.functional_call(layer, weights, (x, logits)) * 2

    arguments = torchax.interop.jax_view((dict(layer.named_buffers()), place(x, mesh), place(logits, mesh)))
    jitted = jax.jit(torchax.interop.jax_view(program))
    assert not jitted.trace(*arguments).jaxpr.consts
    assert reference.row_error(jitted(*arguments), 2 * expected) < 1e-4


def test_leading_dimensions_and_tensors_on_one_device_are_taken(plain):
    layer, _, x, logits, expected = plain
    with torchax.default_env():
        y = layer(x.reshape(2, 4, -1).to("jax"), logits.to("jax")[:TOKENS])
        assert layer(x[:0].to("jax"), logits[:0].to("jax")).shape == (0, 128)
    assert error(y, expected.reshape(2, 4, -1)) < 1e-4


def test_casting_a_parent_module_leaves_the_packed_weights_alone(plain):
    layer, mesh, x, logits, expected = plain
    with torchax.default_env():
        torch.nn.Sequential(layer).to("jax").to(torch.bfloat16)
        assert error(layer(place(x, mesh), place(logits, mesh)), expected) < 1e-4


def test_bad_calls_are_named(plain):
    layer, mesh, x, logits, _ = plain
    with pytest.raises(InvalidArgumentError, match="hidden_states: expected a torchax tensor"):
        layer(x, place(logits, mesh))
    with pytest.raises(InvalidArgumentError, match=r"expected shape \[8, 8\], got \[8, 5\]"):
        layer(place(x, mesh), place(logits[:, :5], mesh))
    with pytest.raises(InvalidArgumentError, match="topk_ids: expected integers"):
        layer.routed(place(x, mesh), place(logits[:, :2], mesh), place(logits[:, :2], mesh))


INT8 = {"w2": torch.zeros(4, 32, 16, dtype=torch.int8)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"w13": torch.zeros(4, 16, 32)}, r"w13 must be \[4, 32, 32\] to match w2"),
        ({"w13": torch.zeros(32, 32)}, r"w13 must be \[experts, out, in\]"),
        ({"w13": torch.zeros(4, 32, 32, dtype=torch.float64)}, "got float64"),
        ({"w13": torch.zeros(4, 32, 32, device="meta")}, "meta device"),
        ({"w2_bias": torch.zeros(4, 32)}, "both w13_bias and w2_bias"),
        ({"w13_bias": torch.zeros(4, 16), "w2_bias": torch.zeros(4, 32)}, r"w13_bias must be \[4, 32\]"),
        ({"w2_scale": torch.ones(4, 1, 1, 32)}, "float32, which takes no w2_scale"),
        (INT8, "int8, which needs w2_scale"),
        (INT8 | {"w2_scale": torch.ones(4, 32, 1)}, r"w2_scale must be \[4, blocks, 1, 32\]"),
        (INT8 | {"w2_scale": torch.ones(4, 3, 1, 32)}, "blocks divides 16"),
        (INT8 | {"w2_scale": torch.ones(4, 1, 1, 32, dtype=torch.uint8)}, "must be floats"),
        ({"selection_bias": torch.zeros(4)}, "selection_bias=True"),
    ],
)
def test_bad_weights_are_named(changes, cause):
    experts = replace(StackedExperts(torch.zeros(4, 32, 32), torch.zeros(4, 32, 16)), **changes)
    with pytest.raises(ConfigError, match=cause):
        ShardedMoE(experts, Routing(2), mesh_of("attn_dp=2"))


def logits_of(model, ids, mesh):
    """Of the whole model as one jitted program."""

    def forward(weights, ids):
        return torch.func.functional_call(model, weights, (ids,), {"use_cache": False}).logits

    weights = dict(model.named_parameters()) | dict(model.named_buffers())
    return np.asarray(torchax.interop.jax_jit(forward)(weights, place(ids, mesh)).jax())


# Between them: shared experts, gated and not; a routed scale; biases and interleaving; gates on the input.
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe", "gpt_oss", "llama4_text"])
def test_a_swapped_model_gives_transformers_logits(family):
    model, mesh = tiny_model(family, num_hidden_layers=2), mesh_of("attn_dp=2")
    ids = torch.arange(3, 11).reshape(2, 4)
    with torch.no_grad():
        expected = model(ids).logits.numpy()
        shard_model(model, mesh)
        assert not [name for name, _ in model.named_parameters() if ".experts." in name]
        assert reference.row_error(logits_of(model, ids, mesh), expected) < 1e-4


def test_a_model_without_experts_to_shard_is_refused():
    mesh = mesh_of("attn_dp=2")
    with pytest.raises(ConfigError, match="LlamaForCausalLM has no MoE layer"):
        shard_model(tiny_model("llama", num_hidden_layers=1), mesh)
    with pytest.raises(ConfigError, match=r"model\.layers\.0\.mlp holds no float experts"):
        shard_model(shard_model(tiny_model("mixtral", num_hidden_layers=1), mesh), mesh)


def test_the_import_leaves_torch_as_it_was():
    assert torch._ops.OpOverloadPacket.__getattr__.__module__ == "torch._ops"
    assert hasattr(torch.ops.aten.prod, "dim_Dimname") == ("dim_Dimname" in torch.ops.aten.prod.overloads())


@pytest.mark.slow
def test_torchax_still_needs_the_workaround():
    """Once this fails, compat.py can go."""
    alone = subprocess.run([sys.executable, "-c", "import torchax"], capture_output=True, text=True)
    assert ("dim_Dimname" in alone.stderr) == ("dim_Dimname" not in torch.ops.aten.prod.overloads())


def snippets():
    return re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)


def test_the_layer_snippet_runs():
    names = {}
    exec(snippets()[0], names)
    assert names["y"].shape == names["x"].shape
    assert reference.row_error(names["y_jitted"].jax(), names["y"].jax()) < 1e-6


def run_model_snippet(name):
    names = {}
    exec(snippets()[1].replace(GRANITE, name), names)
    with torch.no_grad():
        return names["logits"].jax(), transformers.AutoModelForCausalLM.from_pretrained(name)(names["ids"]).logits


def test_the_model_snippet_runs(tmp_path):
    tiny_model("granitemoe", num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(tmp_path)
    assert reference.row_error(*run_model_snippet(str(tmp_path))) < 1e-4


@pytest.mark.slow
def test_the_model_snippet_runs_granite():
    ours, theirs = run_model_snippet(GRANITE)
    print(f"worst row: {(worst := reference.row_error(ours, theirs.float())):.2e}")
    assert worst < 0.1


def test_experts_stay_with_moe_cluster_and_a_compiled_model_notices_their_change(tmp_path):
    stock, mesh, ids = write_tiny("qwen2_moe", tmp_path / "first"), mesh_of("attn_dp=2"), torch.tensor([[5, 6, 7, 8]])
    write_tiny("qwen2_moe", tmp_path / "second", seed=1)
    experts = moe_cluster.load(tmp_path / "first", mesh="data=1")
    model = shard_model(from_pretrained(tmp_path / "first", experts, keep_layers=[2]), mesh)

    @jax.jit
    def logits(ids):
        with torchax.default_env(), torch.no_grad():
            return model(torchax.interop.torch_view(ids), use_cache=False).logits.jax()[0]

    assert reference.row_error(logits(ids.numpy()), stock(ids).logits[0].detach()) < 1e-3
    experts.update(tmp_path / "second")
    with pytest.raises(moe_cluster.WeightsChangedError, match="load and shard the model again"):
        logits(ids.numpy())


@pytest.mark.slow
def test_the_example_decodes_as_transformers_does(tmp_path):
    stock, tokenizer = write_tiny("granitemoe", tmp_path, initializer_range=0.2), write_tokenizer(tmp_path)
    right = stock.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8, eos_token_id=None)[0, 3:]
    with Service(tmp_path) as service:
        command = [
            sys.executable,
            DOCS.parents[1] / "examples/compiled_decode.py",
            tmp_path,
            service.address,
            "w5 w6 w7",
        ]
        assert subprocess.check_output(command, text=True).strip() == tokenizer.decode(right)
