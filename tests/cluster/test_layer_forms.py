"""Layers that take other rows than their neighbours, or than their router, through a real service."""

import numpy as np
import pytest
import torch

from moe_cluster import InvalidArgumentError
from moe_cluster.integrations.transformers import from_pretrained
from moe_cluster.monitoring.workload import make_requests
from tests import census
from tests.checkpoints import block_output, moe_blocks, tiny_model
from tests.reference import row_error
from tests.service import Service

pytestmark = pytest.mark.slow


def test_layers_with_different_numbers_of_experts(tmp_path):
    model = tiny_model("qwen3_moe")
    model.model.layers[2].mlp = tiny_model("qwen3_moe", num_local_experts=6).model.layers[2].mlp
    model.save_pretrained(tmp_path)
    x = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)

    with Service(tmp_path) as service:
        for layer, block in moe_blocks(model).items():
            logits = x @ block.gate.weight.detach().numpy().T
            assert row_error(service.client.forward(layer, x, router_logits=logits), block_output(block, x)) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["nemotron_h", "deepseek_v4"], ids=["latent", "routed by token id"])
@torch.no_grad()
def test_an_engine_and_the_bench_on_two_hosts(model_type, tmp_path):
    stock, ids = census.build(model_type), torch.arange(3, 17).view(2, 7)
    stock.save_pretrained(tmp_path)

    with Service(tmp_path, "--hosts", 2, "--exchange", "all_to_all") as service:
        layers = service.client.describe().layers
        assert row_error(from_pretrained(tmp_path, service.address)(ids).logits, stock(ids).logits) < 1e-3
        for request in (make_requests(layers, 4, skew, seed=0)[0] for skew in (None, 1.0)):
            assert service.client.forward(**request).shape == request["x"].shape
        if layers[0].routing.by_client:
            with pytest.raises(InvalidArgumentError, match="chosen by token id"):
                service.client.forward(layers[0].layer, np.ones((1, 64), np.float32))
