"""vLLM's own MoE blocks, loaded from checkpoints through the plugin, against transformers' blocks."""

import shutil
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch
import transformers
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from moe_cluster import Client, UnavailableError
from tests import census
from tests.checkpoints import block_output, moe_blocks, randomise_as_mxfp4
from tests.reference import row_error
from tests.service import Service
from tests.vllm.engine import blocks, call, loaded, pairs_computed, tokens

X = tokens(21)  # more than one of the server's steps
IN_PROCESS = ["qwen2_moe", "llama4_text", "granitemoe", "granitemoeshared", "mixtral", "olmoe", "qwen3_moe", "glm4_moe"]


def worst_error(folder, oracle, address, **arguments):
    with loaded(folder, address, **arguments) as (config, model):
        ours, theirs = blocks(model), moe_blocks(oracle)
        assert ours.keys() == theirs.keys() != set()
        held = [p for layer in model.modules() if isinstance(layer, RoutedExperts) for p in layer.parameters()]
        assert all(parameter.ndim == 1 for parameter in held)  # a selection bias at most
        return max(row_error(call(ours[n], X, config), block_output(theirs[n], X)) for n in ours)


# A shared expert or a routed scale that was applied twice, or not at all, would be far outside the tolerance.
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_blocks_through_a_live_server_match_transformers(family, tiny, deepseek):
    folder, oracle = tiny(family)
    with nullcontext(deepseek) if family == "deepseek_v3" else Service(folder) as service:
        before = pairs_computed(service)
        assert worst_error(folder, oracle, service.address) < 1e-4
        assert pairs_computed(service) - before == len(X) * oracle.config.num_experts_per_tok * len(moe_blocks(oracle))


@pytest.mark.parametrize("family", IN_PROCESS)
def test_blocks_with_local_experts_match_transformers(family, tiny):
    assert worst_error(*tiny(family), "local") < 1e-4


def test_latent_experts_without_a_gate(tmp_path, monkeypatch):
    """vLLM builds such a layer only for a GPU, on account of kernels that the plugin does not use."""
    monkeypatch.setattr(moe_config, "current_platform", Mock(wraps=moe_config.current_platform, is_xpu=lambda: True))
    oracle = census.build("nemotron_h")
    oracle.save_pretrained(tmp_path)
    assert worst_error(tmp_path, oracle, "local") < 1e-4


def test_mxfp4_experts_need_no_kernel_of_vllms(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt_oss")[0], tmp_path / "model")
    randomise_as_mxfp4(folder)
    dequantised = transformers.Mxfp4Config(dequantize=True)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=dequantised).float()
    with loaded(folder, "local", dtype="bfloat16") as (config, model):
        y = call(blocks(model)[0], X, config)
    errors = [row_error(*rows) for rows in zip(y, block_output(moe_blocks(oracle)[0], X), strict=True)]
    assert np.median(errors) < 2e-2  # in bfloat16, vLLM's router may choose another expert for a row or two


def test_rows_that_are_not_finite_spoil_only_themselves(tiny, deepseek):
    folder, oracle = tiny("deepseek_v3")
    x = X.copy()
    x[0, 3], x[5] = np.inf, np.nan
    good = np.isfinite(x).all(axis=1)
    with loaded(folder, deepseek.address) as (config, model):
        y = call(blocks(model)[1], x, config)
    assert np.isnan(y[~good]).all()
    assert row_error(y[good], block_output(moe_blocks(oracle)[1], x[good])) < 1e-4


def test_a_block_compiles_as_one_graph(tiny, deepseek):
    folder, oracle = tiny("deepseek_v3")
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    with loaded(folder, deepseek.address) as (config, model):
        y = call(torch.compile(blocks(model)[1], fullgraph=True, backend=backend), X, config)
    assert [code.count("torch.ops.moe_cluster.routed_experts") for code in graphs] == [1]
    assert row_error(y, block_output(moe_blocks(oracle)[1], X)) < 1e-4


def test_a_restart_of_the_hosts_is_waited_out(tiny, deepseek):
    folder, oracle = tiny("deepseek_v3")
    with loaded(folder, deepseek.address) as (config, model):
        before = deepseek.replica()
        psutil.Process(int(before["hosts"][0]["pid"])).kill()
        assert row_error(call(blocks(model)[1], X, config), block_output(moe_blocks(oracle)[1], X)) < 1e-4
    assert deepseek.replica()["generation"] > before["generation"]


def test_a_server_that_stays_away_is_given_up_on(tiny, deepseek, closed_address):
    with loaded(tiny("deepseek_v3")[0], deepseek.address) as (config, model):
        blocks(model)[1].experts.routed_experts.quant_method.experts = Client(closed_address, timeout=1)
        with pytest.raises(UnavailableError, match=closed_address):
            call(blocks(model)[1], X, config)
