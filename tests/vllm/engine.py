"""Loads a model as a vLLM worker does, and calls its MoE blocks. None of it needs vLLM's compiled kernels."""

import gc
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import vllm.plugins
from vllm import EngineArgs, ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor import model_loader
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.transformers_utils.config import get_config

torch.accelerator.empty_cache = lambda: None  # as vLLM's CPU worker does before it loads a model
gc.freeze()  # vLLM collects twice in each load, which is slow with all of these modules to walk


@contextmanager
def plugin(address):
    """Has vLLM load its plugins with this address set (None: unset), and afterwards undoes what ours did."""
    with (
        patch.dict(os.environ, {} if address is None else {"MOE_CLUSTER_ADDRESS": address}),
        patch.dict(model_loader._LOAD_FORMAT_TO_MODEL_LOADER),
        patch.object(RoutedExperts, "_get_quant_method", RoutedExperts._get_quant_method),
    ):
        vllm.plugins.plugins_loaded = False
        vllm.plugins.load_general_plugins()
        yield


def configure(folder, **arguments):
    for name in get_config(folder, trust_remote_code=False).architectures:
        # As a class, which spares vLLM inspecting it in a new process.
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    usual = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 64}
    usual["compilation_config"] = {"custom_ops": ["none"]}
    return EngineArgs(str(folder), **usual | arguments).create_engine_config()


@contextmanager
def ranks(config, rank=0, meeting=None):
    """This process as one of `config`'s ranks, which find each other through the file `meeting`."""
    parallel = config.parallel_config
    parallel.data_parallel_rank, parallel.rank = divmod(rank, parallel.world_size)
    with tempfile.TemporaryDirectory() as alone, set_current_vllm_config(config):
        where = Path(meeting or f"{alone}/ranks").as_uri()
        torch.distributed.init_process_group("gloo", where, rank=rank, world_size=parallel.world_size_across_dp)
        try:
            distributed.init_distributed_environment(parallel.world_size, parallel.rank, where, rank, "gloo")
            distributed.initialize_model_parallel(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


@contextmanager
def loaded(folder, address, **arguments):
    with plugin(address):
        config = configure(folder, **arguments)
        with ranks(config):
            yield config, model_loader.get_model(vllm_config=config)


def blocks(model):
    layers = enumerate(model.model.layers)
    return {n: block for n, layer in layers for block in layer.children() if hasattr(block, "experts")}


@torch.no_grad()
def call(block, x, config, tokens_by_rank=None):
    with set_forward_context(None, config, len(x), tokens_by_rank and torch.tensor(tokens_by_rank)):
        return block(torch.tensor(x, dtype=config.model_config.dtype)).float().numpy()


def tokens(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 64)).astype(np.float32)


def pairs_computed(service):
    return sum(sum(layer["device_load"]) for layer in service.client.status()["layers"])
