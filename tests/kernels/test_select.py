"""A JAX that cannot import one platform's kernel still runs the others."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from moe_cluster.errors import ConfigError
from moe_cluster.kernels.select import select_kernel

MODULES = {"pallas": "moe_cluster.kernels.tpu.grouped", "triton": "moe_cluster.kernels.gpu.grouped"}

WITHOUT_PALLAS = """
import sys

sys.modules["jax.experimental.pallas"] = None  # importing it now raises ImportError

import numpy as np

import moe_cluster
from tests.reference import row_error

x = np.random.default_rng(0).normal(size=(16, 128)).astype(np.float32)
one = moe_cluster.load(sys.argv[1], load_format="dummy", mesh="data=1", kernel="xla")
two = moe_cluster.load(sys.argv[1], load_format="dummy", mesh="attn_dp=2", exchange="all_to_all")
print(row_error(two.forward(0, x), one.forward(0, x)))
"""
CONFIG = """{"model_type": "olmoe", "num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 32,
"num_experts": 4, "num_experts_per_tok": 2, "torch_dtype": "float32"}"""


def test_a_layer_is_computed_without_pallas(tmp_path):
    (tmp_path / "config.json").write_text(CONFIG)
    command = [sys.executable, "-c", WITHOUT_PALLAS, tmp_path]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 1e-5


@pytest.mark.parametrize(("name", "platform"), [("pallas", "tpu"), ("triton", "cuda")])
def test_auto_replaces_an_unavailable_kernel_and_its_name_is_refused(name, platform, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, MODULES[name], None)
    cause = f"the {name} kernel is unavailable with JAX {jax.__version__}"

    assert select_kernel("auto", platform, threads=1).name == "xla"
    (warning,) = caplog.records
    assert warning.levelname == "WARNING"
    assert cause in warning.getMessage()

    with pytest.raises(ConfigError, match=cause):
        select_kernel(name, platform, threads=1)
