"""Needs no torch, so that it also runs in `make test-newest`."""

import json

import numpy as np
import pytest

import moe_cluster
from tests.reference import row_error
from tests.service import Service

CONFIG = {"model_type": "gpt_oss", "num_hidden_layers": 1, "num_local_experts": 6, "num_experts_per_tok": 2}


@pytest.mark.slow
@pytest.mark.newest
def test_two_hosts_serve_random_quantised_weights_from_a_config_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": 96, "intermediate_size": 64}))
    (tmp_path / "serve.yaml").write_text("hosts: 2\nload-format: dummy\nquantize: mxfp4\ndtype: float32\n")
    x = np.random.default_rng(0).normal(size=(21, 96)).astype(np.float32)
    alone = moe_cluster.load(tmp_path, load_format="dummy", quantize="mxfp4", dtype="float32", mesh="data=1")

    with Service(tmp_path, "--config", tmp_path / "serve.yaml") as service:
        assert row_error(service.client.forward(0, x), alone.forward(0, x)) < 1e-4
        assert (service.replica()["generation"], service.replica()["excluded"]) == (1, [])
