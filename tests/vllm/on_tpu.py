"""Loads a model through tpu-inference, on four CPU devices, and compiles its MoE blocks as its own step does.

It runs in a process of its own, since tpu-inference replaces many of vLLM's layers. `prepare` must come first.
"""

import os
import sys
from pathlib import Path
from types import ModuleType

import numpy as np


def prepare():
    # Without these, importing tpu-inference asks the cloud's metadata server what machine this is.
    os.environ.update(TPU_NAME="none", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_ID="0", TPU_SKIP_MDS_QUERY="1")
    os.environ.update(JAX_NUM_CPU_DEVICES="4", NEW_MODEL_DESIGN="1", VLLM_TARGET_DEVICE="tpu")
    sys.path.append(str(Path(sys.prefix, "tpu-inference")))
    import moe_cluster.integrations.torchax  # noqa: F401  It mends torchax, which tpu-inference imports.

    # tpu-inference frees each weight once it is on the device, which torch refuses after NumPy has seen a float32 one.
    sys.modules["torch"].UntypedStorage.resize_ = lambda storage, size: storage
    sys.modules["libtpu"] = ModuleType("libtpu")  # vLLM takes a machine for a TPU's if it can import this.
    from vllm.platforms import current_platform

    assert current_platform.is_tpu()
    del sys.modules["libtpu"]


def run_blocks(folder, address, x, axes, environment=None, **arguments):
    """Returns each block's answer by layer, the names of the program's arguments, and its text."""
    from unittest.mock import patch

    import jax
    import torch
    import torchax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from torchax.interop import jax_view, torch_view
    from tpu_inference.distributed import jax_parallel_state
    from tpu_inference.layers.common.sharding import MESH_AXIS_NAMES, ShardingAxisName
    from tpu_inference.models.common.model_loader import get_model
    from tpu_inference.models.vllm.vllm_model_wrapper_context import set_vllm_model_wrapper_context
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    from tests.vllm.engine import blocks, configure, plugin

    sizes = [axes.get(name, 1) for name in MESH_AXIS_NAMES]
    mesh = Mesh(np.reshape(jax.devices()[: np.prod(sizes)], sizes), MESH_AXIS_NAMES)
    with patch.dict(os.environ, environment or {}), plugin(address):
        config = configure(folder, tensor_parallel_size=mesh.size, compilation_config={}, **arguments)
        with set_current_vllm_config(config):
            if not torch.distributed.is_initialized():  # as tpu-inference's worker does: one rank, whatever the mesh
                distributed.init_distributed_environment(1, 0, Path(folder, "ranks").as_uri(), 0, "gloo")
                distributed.ensure_model_parallel_initialized(1, 1)
                jax_parallel_state.init_pp_distributed_environment("", 0, 1, jax.devices()[0], need_pp=False)
            loaded = get_model(config, jax.random.key(0), mesh)
    runner, weights = loaded.model.model, loaded.state

    class Blocks(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.vllm_model = runner.vllm_model

        def forward(self, rows):
            return {layer: block(rows) for layer, block in blocks(self.vllm_model).items()}

    @jax.jit
    def step(weights, rows):
        context = set_vllm_model_wrapper_context(kv_caches=[], mesh=mesh, vllm_config=config)
        with torchax.default_env(), context, set_forward_context(None, config, len(rows)):
            return jax_view(
                torch.func.functional_call(Blocks(), torch_view(weights), torch_view(rows), tie_weights=False)
            )

    rows = jax.device_put(x, NamedSharding(mesh, PartitionSpec(ShardingAxisName.ATTN_DATA)))
    with jax.set_mesh(mesh):
        return jax.device_get(step(weights, rows)), list(weights), step.lower(weights, rows).as_text()
