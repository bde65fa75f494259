"""Every MoE language model of the installed transformers gives stock's logits, or is refused by name."""

import numpy as np
import pytest
import torch

import moe_cluster
from moe_cluster.checkpoint import open_model
from moe_cluster.checkpoint.families import REFUSED
from moe_cluster.integrations.transformers import from_pretrained, moe_blocks, overlap_shared_experts
from tests import census
from tests.checkpoints import block_output, digest_of
from tests.reference import row_error

TYPES = census.moe_types()
SAMPLE = ("deepseek_v4", "nemotron_h", "gemma4_text", "longcat_flash", "phimoe", "qwen3_vl_moe", "inkling_text", "doge")
IDS = torch.randint(3, 90, (2, 7), generator=torch.Generator().manual_seed(0))


def contents(folder):
    """The last layer's spec, one of its experts, and its router where the service uses one."""
    model = open_model(folder)
    layer, spec = [*model.specs.items()][-1]
    reader = model.reader(layer)
    expert = reader.expert(3, slice(0, spec.experts.width))
    matrices = [matrix.values for matrix in (expert.gate, expert.up, expert.down) if matrix]
    return spec, matrices, None if spec.routing.by_client else vars(reader.router())


def test_at_most_one_type_in_twenty_is_refused():
    assert set(SAMPLE) < set(TYPES)
    assert len(set(TYPES) & set(REFUSED)) <= 0.05 * len(TYPES)


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=() if name in SAMPLE else (pytest.mark.slow, pytest.mark.exhaustive)) for name in TYPES],
)
@torch.no_grad()
def test_a_type_matches_stock(model_type, tmp_path):
    stock = census.build(model_type)
    stock.save_pretrained(tmp_path)
    if model_type in REFUSED:
        with pytest.raises(moe_cluster.CheckpointError, match=f"{model_type}.* is not served, because"):
            moe_cluster.load(tmp_path)
        return

    stock.save_pretrained(tmp_path / "fused", save_original_format=False)
    np.testing.assert_equal(contents(tmp_path / "fused"), contents(tmp_path))
    with moe_cluster.load(tmp_path, mesh="data=1") as experts:
        model, report = from_pretrained(tmp_path, experts, output_loading_info=True)
        blocks = moe_blocks(stock)

        assert [info.layer for info in experts.describe().layers] == list(blocks)
        assert not any(list(block.experts.parameters()) for _, block in moe_blocks(model).values())
        assert not report["missing_keys"]
        assert row_error(census.logits(model, IDS), census.logits(stock, IDS)) < 1e-3
        overlap_shared_experts(model)
        assert row_error(census.logits(model, IDS), census.logits(stock, IDS)) < 1e-3
        # An engine routes for itself, so the service's own routing and shared expert need a check of their own.
        for info in experts.describe().layers:
            if not info.routing.by_client:
                x = np.random.default_rng(0).normal(size=(13, info.hidden)).astype(np.float32)
                assert row_error(experts.forward(info.layer, x), block_output(blocks[info.layer][1], x)) < 1e-4


@pytest.fixture(scope="module")
def hashed(tmp_path_factory):
    """Its first three layers choose their experts by token id."""
    census.build("deepseek_v4").save_pretrained(folder := tmp_path_factory.mktemp("deepseek_v4"))
    return folder


@pytest.mark.parametrize("x", [np.ones((2, 64), np.float32), torch.ones(2, 64)], ids=["numpy", "torch"])
def test_a_layer_that_cannot_route_says_so_and_refuses_to(hashed, x):
    with moe_cluster.load(hashed, mesh="data=1") as experts:
        assert [bool(info.routing.by_client) for info in experts.describe().layers] == [True, True, True, False]
        for logits in (None, np.ones((2, 8), np.float32)):
            with pytest.raises(moe_cluster.InvalidArgumentError, match=r"needs topk_ids .* chosen by token id"):
                experts.forward(0, x, router_logits=logits)


@pytest.mark.parametrize("model_type", ["nemotron_h", "muse_spark"])
def test_the_digest_covers_latent_projections_and_norms(model_type, tmp_path):
    model, digests = census.build(model_type), []
    layer, (_, block) = next(iter(moe_blocks(model).items()))
    names = [name for name, _ in block.named_parameters() if "latent_proj" in name or "post_expert_norm" in name]
    for number, name in enumerate([None, *names]):
        if name:
            block.get_parameter(name).data.view(-1)[-1] += 1
        model.save_pretrained(tmp_path / str(number))
        digests.append(digest_of(open_model(tmp_path / str(number)), layer))
    assert len(set(digests)) == 1 + len(names) > 1
