"""The torchax module, built from the weights that stock vLLM loaded into its own layer."""

from concurrent.futures import ProcessPoolExecutor

import jax
import pytest
import torch
from vllm.model_executor.model_loader import get_model_loader

from moe_cluster.layer import make_mesh
from moe_cluster.spec import MeshShape, Routing
from tests.checkpoints import block_output, moe_blocks
from tests.reference import row_error
from tests.vllm.engine import blocks, configure, ranks, tokens

ROUTINGS = {
    "granitemoe": Routing(3, select_first=True),
    "gpt_oss": Routing(3, select_first=True),
    "deepseek_v3": Routing(3, "sigmoid", renormalize=True, scale=2.5, selection_bias=True, groups=4, top_groups=2),
    "llama4_text": Routing(1, "sigmoid", select_first=True),
}


@pytest.fixture(scope="module")
def apart(processes):
    """Importing torchax makes `jax` torch's accelerator, after which `torch.compile` fails in that process."""
    with ProcessPoolExecutor(1, processes) as pool:
        yield pool


@torch.no_grad()
def routed_output(folder, routing, x):
    from moe_cluster.integrations.torchax import ShardedMoE, StackedExperts, place

    config = configure(folder)
    with ranks(config):
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        loader.load_weights(model, config.model_config)
    block, mesh = blocks(model)[1], make_mesh(MeshShape(attn_dp=2), jax.devices()[:2])
    router, x = block.gate if hasattr(block, "gate") else block.router, torch.from_numpy(x)
    logits = torch.nn.functional.linear(x, router.weight, router.bias)
    layer = ShardedMoE(StackedExperts.of_vllm(block.experts), routing, mesh)
    return layer(hidden_states=place(x, mesh), router_logits=place(logits, mesh)).numpy()


@pytest.mark.parametrize("family", ROUTINGS)
def test_a_real_layers_weights_give_transformers_answer(family, tiny, apart):
    (folder, oracle), x = tiny(family), tokens(8)
    theirs, y = moe_blocks(oracle)[1], apart.submit(routed_output, folder, ROUTINGS[family], x).result(timeout=120)
    for name, shared in theirs.named_children():
        if name.startswith("shared_expert"):
            y += block_output(shared, x)
    assert row_error(y, block_output(theirs, x)) < 1e-4
