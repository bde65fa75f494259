"""Loads a vLLM model without its routed experts, and checks that the service has each one that is left out."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor import model_loader
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform

from moe_cluster.calls import Experts, TensorSample, router_fingerprint
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.checkpoint.adapter import OTHER_TOWERS
from moe_cluster.errors import ConfigError, needs_extra, require_private_names
from moe_cluster.integrations.contract import connect, require_same_layer
from moe_cluster.integrations.download import without_experts
from moe_cluster.integrations.kept import (
    adapted_layers,
    lacking_kept_experts,
    remote_layers,
    require_unadapted,
    served_too,
)
from moe_cluster.integrations.same_weights import (
    activations_in,
    local_folder,
    require_real_weights,
    require_same_checkpoint,
    sample_of,
)
from moe_cluster.integrations.vllm import ADDRESS, IGNORE_SETTING, LOCAL, REQUIREMENT, graphs, settings
from moe_cluster.integrations.vllm.method import Weightless, keeping
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.spec import ComputeDtype, key_list
from moe_cluster.transport.credentials import TOKEN_VARIABLE, Tls

_FORMATS = ("auto", "hf", "safetensors", "dummy")
_EXPERT_TENSOR = re.compile(
    r"\b(?:layers|blocks)\.(\d+)\.(?:(?:\w+\.)?experts|block_sparse_moe\.(?:in|out)put_linear|moe\.(?:gate|up|down)_proj)\."
)
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/?$")
_ACTIVATIONS = {"swigluoai_uninterleave": "swigluoai", "swiglustep": "silu_clamp", "situ": "softcap"}  # by vLLM's names
_ROUTER_TENSOR = re.compile(r"\blayers\.(\d+)\.\w+\.(?:gate|router|router\.layer)\.weight$")


class ExpertlessLoader(model_loader.DefaultModelLoader):
    """vLLM makes one for each model: the target, and any that drafts for it. A draft keeps all of its experts."""

    def __init__(self, address: str, kept: Collection[int], load_config: Any) -> None:
        if load_config.load_format not in _FORMATS:
            given, known = load_config.load_format, ", ".join(_FORMATS)
            raise ConfigError(f"the moe-cluster plugin does not support --load-format {given}; use one of {known}")
        super().__init__(load_config)
        self._address = address
        self._kept = kept
        self._config: Any = None  # vLLM's, once the model has been built
        self._is_draft = False
        self._methods: dict[int, Weightless] = {}
        self._stage = range(0)  # the layers that this pipeline stage builds
        self._unfilled: set[int] = set()  # layers whose experts are kept, and have not been seen in the checkpoint
        self._samples: list[TensorSample] = []  # of the tensors that have been loaded
        self._files: dict[str, str] = {}  # by a model's name: what is loaded in its place

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
        self._config = vllm_config
        self._is_draft = settings.is_draft(vllm_config, model_config, prefix)
        if not self._is_draft:
            settings.require_supported(vllm_config, self._address)
            vllm_config.additional_config["moe_cluster"] = sorted(self._kept)  # part of the compile cache's key
            if not current_platform.is_tpu():
                graphs.keep_only_pieces(vllm_config)
                graphs.guard_steps()
        with keeping(None if self._is_draft else self._kept):
            model = super().create_model(vllm_config, model_config, prefix)
        found = {extract_layer_index(one.layer_name): one for one in model.modules() if isinstance(one, RoutedExperts)}
        self._unfilled = {number for number in found if self._is_draft or number in self._kept}
        if self._is_draft:
            return model
        if not found and not model_config.is_moe:
            raise ConfigError(f"{model_config.model} has no MoE layer for moe-cluster to take over; unset {ADDRESS}")
        self._stage = range(*model_config.get_layers_start_end_indices(vllm_config.parallel_config))
        other_stages = set(range(model_config.get_total_num_hidden_layers())) - set(self._stage)
        remote = remote_layers({*found, *other_stages}, self._kept)
        layers = [_require_taken_over(found[number]) for number in remote if number in found]
        self._methods = {layer.quant_method.number: layer.quant_method for layer in layers}
        if layers or self._address != LOCAL:
            self._attach(layers, model_config)
        return model

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        if self.load_config.load_format == "dummy":
            return model_loader.DummyModelLoader(self.load_config).load_weights(model, model_config)
        if self._config is None:
            raise ConfigError("the moe-cluster plugin cannot reload weights: the service would keep the old experts")
        name, is_remote = model_config.model, self._address != LOCAL
        hub = {"revision": model_config.revision, "cache_dir": self.load_config.download_dir}
        is_checked, predicts = is_remote and self._methods, settings.predicts(self._config)
        if is_checked:
            self._require_real_and_unadapted()
        if is_checked or (is_remote and self._is_draft and predicts):
            self._files[name] = _without_experts(name, self._kept, predicts, hub) or name
        super().load_weights(model, model_config)
        if self._unfilled:
            raise lacking_kept_experts(name, f"the experts of layers {sorted(self._unfilled)}")
        if is_checked:
            folder = local_folder(self._files[name], **hub)
            for layer, activation in activations_in(folder, self._methods).items():
                require_same_layer(self._served, layer, activation)
            layers = [*self._methods, *served_too(self._served, self._kept)]
            require_same_checkpoint(self._served, layers, self._samples, name, folder)
        return None

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """Tensors are memory-mapped, so one that is passed over is never read; nor is a file of nothing else."""
        unused = source.is_unused_weight or (lambda name: False)
        if not source.subfolder:
            source = replace(source, model_or_path=self._files.get(source.model_or_path, source.model_or_path))
        source = replace(source, is_unused_weight=lambda name: self._is_elsewhere(name) or unused(name))
        for name, tensor in super()._get_weights_iterator(source):
            if self._is_elsewhere(name):
                continue
            if found := _EXPERT_TENSOR.search(name):
                self._unfilled.discard(int(found[1]))
                if self._is_draft and OTHER_TOWERS.search(name):  # Such layers have numbers of their own.
                    self._unfilled.clear()
            self._require_same_router(name, tensor)
            if sample := sample_of(name, tensor):
                self._samples.append(sample)
            yield name, tensor

    def _attach(self, layers: list[Any], model_config: Any) -> None:
        name, revision = model_config.model, model_config.revision
        dtype: ComputeDtype = "bfloat16" if model_config.dtype == torch.bfloat16 else "float32"
        load_format = "dummy" if self.load_config.load_format == "dummy" else "safetensors"
        listed = os.environ.get(IGNORE_SETTING, "").strip()
        options = ModelOptions(
            tuple(self._methods),
            dtype,
            None,
            load_format,
            revision,
            ignored_settings=key_list(listed) if listed else (),
            hub_cache=self.load_config.download_dir,
        )
        experts = model = None
        if self._address != LOCAL:
            experts = connect(self._address, *_access())
        elif not current_platform.is_tpu():
            experts = _load_here(name, options)
        if experts:
            self._served = experts.describe()
        else:
            model = open_model(name, options)
            model.download()
            self._served = model.describe(())
        for layer in layers:
            require_same_layer(self._served, layer.quant_method.number, _shapes(layer))
            layer.quant_method.experts = experts
            if current_platform.is_tpu():
                layer.quant_method.route_as(layer, self._served)
            if model:
                layer.quant_method.hold(layer, model)
        for info in self._served.layers:
            if self._has_escaped(info.layer):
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
        require_unadapted(self._kept, adapted_layers(self._served, self._kept), origin.adapter)

    def _is_elsewhere(self, name: str) -> bool:
        found = _EXPERT_TENSOR.search(name)
        if found is None or self._is_draft:
            return False
        if OTHER_TOWERS.search(name[: found.start()]):  # prediction layers, say
            return True
        if self._has_escaped(int(found[1])):
            raise _escaped(f"the layer that holds {name}")
        return int(found[1]) not in self._kept

    def _has_escaped(self, layer: int) -> bool:
        return layer in self._stage and layer not in self._methods and layer not in self._kept

    def _require_same_router(self, name: str, tensor: torch.Tensor) -> None:
        """The router is the one weight that both sides read."""
        found = _ROUTER_TENSOR.search(name)
        if found and int(found[1]) in self._methods and tensor.is_floating_point() and tensor.itemsize > 1:
            fingerprint = router_fingerprint(tensor.float().cpu().numpy())
            require_same_layer(self._served, int(found[1]), {"router_fingerprint": fingerprint})


def install(address: str, kept: Collection[int]) -> None:
    """For every format, so that none can load a model past the checks."""
    require_private_names(model_loader, "_LOAD_FORMAT_TO_MODEL_LOADER", library=REQUIREMENT)
    require_private_names(model_loader.DefaultModelLoader, "_get_weights_iterator", library=REQUIREMENT)
    loaders = model_loader._LOAD_FORMAT_TO_MODEL_LOADER
    loaders.update(dict.fromkeys(loaders, partial(ExpertlessLoader, address, kept)))


def _load_here(name: str, options: ModelOptions) -> Experts:
    with needs_extra("local"):
        from moe_cluster.runtime.local import LocalExperts
    return LocalExperts(name, options, RuntimeOptions())


def _without_experts(name: str, kept: Collection[int], predicts: bool, hub: dict[str, Any]) -> str | None:
    """Offline, vLLM has put the cache's folder in place of the model's name, and that folder may hold no weights."""
    if (cached := _SNAPSHOT.search(name)) and not any(Path(name).glob("*.safetensors")):
        name, hub = cached[1].replace("--", "/"), hub | {"revision": cached[2]}
    return without_experts(name, kept, predicts=predicts, **hub)


def _require_taken_over(layer: Any) -> Any:
    if not isinstance(layer.quant_method, Weightless):
        raise _escaped(f"{layer.layer_name} ({type(layer).__name__})")
    if layer.expert_map_manager.num_fused_shared_experts:
        raise ConfigError(
            f"{layer.layer_name} fuses its shared expert with the routed ones, which the moe-cluster plugin "
            "does not support; set VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0"
        )
    return layer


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
