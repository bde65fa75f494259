"""vLLM's TPU platform: tpu-inference's own loading and sharding, with the plugin, on CPU devices."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from moe_cluster import ConfigError
from tests.checkpoints import block_output, moe_blocks
from tests.reference import row_error
from tests.service import Service
from tests.vllm import on_tpu
from tests.vllm.engine import pairs_computed, tokens

X = tokens(16)


@pytest.fixture(scope="module")
def run():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), on_tpu.prepare) as pool:
        yield lambda *arguments, **options: pool.submit(on_tpu.run_blocks, *arguments, **options).result(300)


@pytest.fixture(scope="module")
def glm(tiny):
    """It has groups of experts, a selection bias, a routed scale and a shared expert, and needs no MLA."""
    folder, oracle = tiny("glm4_moe", n_shared_experts=4)
    with Service(folder) as service:
        yield folder, oracle, service


def worst_error(answers, oracle, rows=slice(None)):
    assert answers.keys() == moe_blocks(oracle).keys()
    return max(row_error(answers[n][rows], block_output(block, X[rows])) for n, block in moe_blocks(oracle).items())


@pytest.mark.parametrize("axes", [{}, {"model": 4}, {"attn_dp": 2, "model": 2}], ids=str)
def test_remote_experts_are_never_loaded_and_get_each_row_once(run, glm, axes):
    folder, oracle, service = glm
    before, x = pairs_computed(service), X.copy()
    x[-1] = np.nan  # as a padding row may be
    answers, weights, _ = run(folder, service.address, x, axes)
    assert worst_error(answers, oracle, slice(-1)) < 1e-4
    assert pairs_computed(service) - before == 15 * 3 * len(answers)
    assert not [name for name in weights if "w13" in name or "packed" in name]


@pytest.mark.parametrize(
    ("family", "axes", "use_ep"),
    [
        ("glm4_moe", {"attn_dp": 2, "model": 2}, True),
        ("qwen3_moe", {"model": 4}, False),
        ("gpt_oss", {"model": 2}, True),  # tpu-inference has a flax model of this family too
        ("llama4_text", {"model": 2}, False),  # and of this, which it would prefer
    ],
    ids=str,
)
def test_local_experts_are_arguments_of_the_program(run, tiny, family, axes, use_ep):
    folder, oracle = tiny(family)
    answers, weights, text = run(folder, "local", X, axes, enable_expert_parallel=use_ep)
    assert worst_error(answers, oracle) < 1e-4
    assert any("packed" in name for name in weights) and "callback" not in text


def test_its_flax_models_are_refused(run, tiny):
    with pytest.raises(ConfigError, match="unset MODEL_IMPL_TYPE=flax_nnx"):
        run(tiny("gpt_oss")[0], "local", X, {}, {"MODEL_IMPL_TYPE": "flax_nnx"})
