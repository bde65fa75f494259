"""Loads a vLLM model without its routed experts, and checks that the service has each one that is left out."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor import model_loader
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

import moe_cluster
from moe_cluster.calls import Experts, TensorSample, router_fingerprint
from moe_cluster.errors import ConfigError, require_private_names
from moe_cluster.integrations.contract import connect, require_same_layer
from moe_cluster.integrations.download import without_experts
from moe_cluster.integrations.same_weights import (
    activations_in,
    local_folder,
    require_real_weights,
    require_same_checkpoint,
    sample_of,
)
from moe_cluster.integrations.vllm import ADDRESS, LOCAL, REQUIREMENT, settings
from moe_cluster.integrations.vllm.method import ClusterMethod
from moe_cluster.transport.credentials import TOKEN_VARIABLE, Tls

_FORMATS = ("auto", "hf", "safetensors", "dummy")
_EXPERT_TENSOR = re.compile(
    r"\b(?:layers|blocks)\.(\d+)\.(?:(?:\w+\.)?experts|block_sparse_moe\.(?:in|out)put_linear|moe\.(?:gate|up|down)_proj)\."
)
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/?$")
_ACTIVATIONS = {"swigluoai_uninterleave": "swigluoai", "swiglustep": "silu_clamp", "situ": "softcap"}  # by vLLM's names
_ROUTER_TENSOR = re.compile(r"\blayers\.(\d+)\.\w+\.(?:gate|router|router\.layer)\.weight$")


class ExpertlessLoader(model_loader.DefaultModelLoader):
    def __init__(self, address: str, load_config: Any) -> None:
        if load_config.load_format not in _FORMATS:
            given, known = load_config.load_format, ", ".join(_FORMATS)
            raise ConfigError(f"the moe-cluster plugin does not support --load-format {given}; use one of {known}")
        super().__init__(load_config)
        self._address = address
        self._methods: dict[int, ClusterMethod] = {}
        self._stage = range(0)  # the layers that this pipeline stage builds
        self._built = False
        self._samples: list[TensorSample] = []  # of the tensors that have been loaded
        self._files: dict[str, str] = {}  # by a model's name: what is loaded in its place

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
        self._built = True
        if vllm_config.speculative_config and not model_config.is_moe:  # a dense draft model
            return super().create_model(vllm_config, model_config, prefix)
        settings.require_supported(vllm_config, self._address)
        settings.adapt_compilation(vllm_config)
        model = super().create_model(vllm_config, model_config, prefix)
        layers = _moe_layers(model)
        self._methods = {layer.quant_method.number: layer.quant_method for layer in layers}
        self._stage = range(*model_config.get_layers_start_end_indices(vllm_config.parallel_config))
        if not layers and not model_config.is_moe:
            raise ConfigError(f"{model_config.model} has no MoE layer for moe-cluster to take over; unset {ADDRESS}")
        if layers or self._address != LOCAL:
            self._attach(layers, self._open(model_config))
        return model

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        if self.load_config.load_format == "dummy":
            model_loader.DummyModelLoader(self.load_config).load_weights(model, model_config)
        else:
            name, remote = model_config.model, self._methods and self._address != LOCAL
            hub = {"revision": model_config.revision, "cache_dir": self.load_config.download_dir}
            if remote:
                self._require_real_and_unadapted()
            files = self._files[name] = (_without_experts(name, hub) if remote else None) or name
            super().load_weights(model, model_config)
            if remote:
                folder = local_folder(files, **hub)
                for layer, activation in activations_in(folder, self._methods).items():
                    require_same_layer(self._served, layer, activation)
                require_same_checkpoint(self._served, self._methods, self._samples, name, folder)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """Tensors are memory-mapped, so one that is passed over is never read; nor is a file of nothing else."""
        if not self._built:
            raise ConfigError("the moe-cluster plugin cannot reload weights: the service would keep the old experts")
        unused = source.is_unused_weight or (lambda name: False)
        if not source.subfolder:
            source = replace(source, model_or_path=self._files.get(source.model_or_path, source.model_or_path))
        source = replace(source, is_unused_weight=lambda name: self._is_elsewhere(name) or unused(name))
        for name, tensor in super()._get_weights_iterator(source):
            if not self._is_elsewhere(name):
                self._require_same_router(name, tensor)
                if sample := sample_of(name, tensor):
                    self._samples.append(sample)
                yield name, tensor

    def _open(self, model_config: Any) -> Experts:
        if self._address != LOCAL:
            return connect(self._address, *_access())
        return moe_cluster.load(
            model_config.model,
            self._methods,
            dtype="bfloat16" if model_config.dtype == torch.bfloat16 else "float32",
            load_format="dummy" if self.load_config.load_format == "dummy" else "safetensors",
            revision=model_config.revision,
        )

    def _attach(self, layers: list[Any], experts: Experts) -> None:
        self._served = experts.describe()
        for layer in layers:
            require_same_layer(self._served, layer.quant_method.number, _shapes(layer))
            layer.quant_method.experts = experts
        for info in self._served.layers:
            if info.layer in self._stage and info.layer not in self._methods:
                raise _escaped(f"layer {info.layer}, which the service holds for {self._served.model},")
        settings.log.info("moe-cluster computes %d MoE layers at %s", len(layers), self._address)

    def _require_real_and_unadapted(self) -> None:
        require_real_weights(self._served, "give vLLM --load-format dummy too")
        origin = self._served.origin
        if origin.engine_needs_adapter:
            raise ConfigError(
                f"the service has merged the adapter {origin.adapter}, which changes more than the routed experts, and "
                "vLLM cannot apply the rest; merge it with PEFT's merge_and_unload, and give both that checkpoint"
            )

    def _is_elsewhere(self, name: str) -> bool:
        found = _EXPERT_TENSOR.search(name)
        if found is None:
            return False
        if int(found[1]) in self._stage and int(found[1]) not in self._methods:
            raise _escaped(f"the layer that holds {name}")
        return True

    def _require_same_router(self, name: str, tensor: torch.Tensor) -> None:
        """The router is the one weight that both sides read."""
        found = _ROUTER_TENSOR.search(name)
        if found and int(found[1]) in self._methods and tensor.is_floating_point() and tensor.itemsize > 1:
            fingerprint = router_fingerprint(tensor.float().cpu().numpy())
            require_same_layer(self._served, int(found[1]), {"router_fingerprint": fingerprint})


def install(address: str) -> None:
    """For every format, so that none can load a model past the checks."""
    require_private_names(model_loader, "_LOAD_FORMAT_TO_MODEL_LOADER", library=REQUIREMENT)
    require_private_names(model_loader.DefaultModelLoader, "_get_weights_iterator", library=REQUIREMENT)
    loaders = model_loader._LOAD_FORMAT_TO_MODEL_LOADER
    loaders.update(dict.fromkeys(loaders, partial(ExpertlessLoader, address)))


def _without_experts(name: str, hub: dict[str, Any]) -> str | None:
    """Offline, vLLM has put the cache's folder in place of the model's name, and that folder may hold no weights."""
    if (cached := _SNAPSHOT.search(name)) and not any(Path(name).glob("*.safetensors")):
        name, hub = cached[1].replace("--", "/"), hub | {"revision": cached[2]}
    return without_experts(name, **hub)


def _moe_layers(model: torch.nn.Module) -> list[Any]:
    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    for layer in layers:
        if not isinstance(layer.quant_method, ClusterMethod):
            raise _escaped(f"{layer.layer_name} ({type(layer).__name__})")
        if layer.expert_map_manager.num_fused_shared_experts:
            raise ConfigError(
                f"{layer.layer_name} fuses its shared expert with the routed ones, which the moe-cluster plugin "
                "does not support; set VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0"
            )
    return layers


def _shapes(layer: Any) -> dict[str, object]:
    config = layer.moe_config
    activation = config.activation.value.removesuffix("_no_mul")
    if activation == "silu" and config.swiglu_limit:
        activation = "clamp_silu"
    return {
        "hidden": config.hidden_dim,
        "num_experts": config.num_experts,
        "width": config.intermediate_size,
        "top_k": config.experts_per_token,
        "activation": _ACTIVATIONS.get(activation, activation),
        "gates_on": "input" if layer.apply_router_weight_on_input else "output",
    }


def _escaped(what: str) -> ConfigError:
    return ConfigError(f"{what} escaped the moe-cluster plugin: vLLM would compute its experts itself; unset {ADDRESS}")


def _access() -> tuple[str | None, Tls | None]:
    variables = "MOE_CLUSTER_TLS_CA", "MOE_CLUSTER_TLS_CERT", "MOE_CLUSTER_TLS_KEY", "MOE_CLUSTER_TLS_SERVER_NAME"
    tls = Tls(*(os.environ.get(variable) or None for variable in variables))
    return os.environ.get(TOKEN_VARIABLE), None if tls == Tls() else tls
