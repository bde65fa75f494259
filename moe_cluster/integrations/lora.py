"""PEFT adapters on a transformers model whose routed experts are elsewhere.

The engine applies its own part of an adapter. The part for the routed experts can only be merged by the service.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils.hub import cached_file

from moe_cluster.calls import Description, Experts
from moe_cluster.checkpoint.adapter import CONFIG, WEIGHTS, Adapter, is_routed
from moe_cluster.errors import ConfigError
from moe_cluster.integrations.same_weights import StoredExperts

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_REMEDY = (
    "serve it with `moe-cluster serve --adapter FOLDER` (or `update --adapter`, or `moe_cluster.load(adapter=)`), "
    "and give the same folder to moe-cluster's from_pretrained(adapter=)"
)


class AdapterLoader:
    """Stands where a model's `load_adapter` stood."""

    def __init__(self, model: Any, experts: Experts) -> None:
        self._model, self._experts = model, experts
        self._merged: set[int] = set()  # the layers in which the service has an adapter that was loaded here

    def __call__(self, peft_model_id: Any = None, *arguments: Any, **options: Any) -> Any:
        refuse_routed_tensors(options.get("adapter_state_dict") or (arguments[2:3] or [None])[0] or ())
        if peft_model_id is not None and (adapter := _open(str(peft_model_id), options)):
            self._require_merged(adapter, str(peft_model_id))
            if all(map(is_routed, adapter.tensors.files)):  # PEFT would complain that it finds nothing to adapt.
                return None
        return type(self._model).load_adapter(self._model, peft_model_id, *arguments, **options)

    def unadapted(self, served: Description) -> Description:
        """Without the fingerprints of routers that both sides have adapted. PEFT keeps the engine's unmerged."""
        layers = (replace(one, router_fingerprint="") if one.layer in self._merged else one for one in served.layers)
        return replace(served, layers=tuple(layers))

    def _require_merged(self, adapter: Adapter, name: str) -> None:
        theirs = {info.layer: StoredExperts.of(info).adapter for info in self._experts.describe().layers}
        same = {layer for layer, digest in theirs.items() if digest and digest == adapter.digest(layer)}
        for layer in adapter.routed_layers:
            if layer not in same:
                held = "another adapter" if theirs.get(layer) else "no adapter"
                raise ConfigError(
                    f"{name} adapts the experts of layer {layer}, where the service has {held}; {_REMEDY}"
                )
        self._merged |= same


def refuse_routed_tensors(names: Iterable[str]) -> None:
    if name := next(filter(is_routed, names), None):
        raise ConfigError(
            f"{name} is for routed experts, which are not in this process, so it would be ignored; if it is a "
            f"fine-tune's, serve that checkpoint; if it is an adapter's, {_REMEDY}"
        )


def _open(name: str, options: dict[str, Any]) -> Adapter | None:
    """None if it is in no form that the service reads. It must then leave the routed experts alone."""
    given = {**getattr(options.get("load_config"), "download_kwargs", {}), **options.get("download_kwargs", {})}
    given |= options | (options.get("adapter_kwargs") or {})
    hub = {key: given[key] for key in _HUB_OPTIONS if given.get(key)}

    def fetch(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)

    if (weights := fetch(WEIGHTS)) and fetch(CONFIG):
        return Adapter.open(str(Path(weights).parent.absolute()))
    if weights:
        with safe_open(weights, "pt") as tensors:
            refuse_routed_tensors(tensors.keys())
    elif pickled := fetch("adapter_model.bin"):
        refuse_routed_tensors(torch.load(pickled, "meta", weights_only=True))
    return None
