"""These tests need vLLM's environment, which `make test-vllm` builds. Elsewhere they are not collected."""

import multiprocessing
import os
import socket
import sys
import tempfile
from functools import cache
from importlib.util import find_spec

import pytest

from tests.service import Service

if find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    _CACHE = tempfile.TemporaryDirectory(prefix="moe-test-vllm-")
    # Before vLLM loads: no usage reports, no route look-up towards a public address, and loopback only.
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_CACHE_ROOT=_CACHE.name)
    os.environ.update(JAX_NUM_CPU_DEVICES="2", PATH=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    for name in ("MOE_CLUSTER_ADDRESS", "VLLM_PLUGINS"):
        os.environ.pop(name, None)

# What the released models' configs say, and vLLM relies on.
_AS_RELEASED = {
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe": {"head_dim": 16},
    "gpt_oss": {"swiglu_limit": 7.0},
    "llama4_text": {"num_experts_per_tok": 1},
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is a checkpoint's folder and transformers' model, made once."""
    from tests.checkpoints import write_tiny

    @cache
    def write(family, **changes):
        folder = tmp_path_factory.mktemp(family)
        return folder, write_tiny(family, folder, **_AS_RELEASED.get(family, {}) | changes)

    return write


@pytest.fixture(scope="session")
def deepseek(tiny):
    """A live server for the family that has most to get wrong: a shared expert, a routed scale and a dense layer."""
    with Service(tiny("deepseek_v3")[0]) as service:
        yield service


@pytest.fixture
def closed_address():
    with socket.socket() as held:  # bound and not listening, so that nothing else can take the port
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(scope="session")
def processes():
    """Starts processes that have vLLM imported already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.checkpoints", "tests.vllm.engine", "vllm.model_executor.models.deepseek_v2"])
    return context
