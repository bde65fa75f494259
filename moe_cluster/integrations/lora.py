"""PEFT adapters on a transformers model whose routed experts are elsewhere.

The engine applies its own part of an adapter. The part for the routed experts can only be merged by the service.
"""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.utils.hub import cached_file

from moe_cluster.calls import SAMPLED_ITEMS, Description, Experts
from moe_cluster.checkpoint.adapter import CONFIG, WEIGHTS, Adapter, is_routed
from moe_cluster.errors import ConfigError
from moe_cluster.integrations.kept import adapted_layers, require_unadapted

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_REMEDY = (
    "serve it with `moe-cluster serve --adapter FOLDER` (or `update --adapter`, or `moe_cluster.load(adapter=)`), "
    "and give the same folder to moe-cluster's from_pretrained(adapter=)"
)


class _Loaded(NamedTuple):
    """An adapter that the engine has taken its part of from a folder."""

    digest: str
    changes_experts: bool
    values: list[object]  # the first of each of its tensors, as they were loaded


class Adapters:
    """A model's adapters. It stands where the model's `load_adapter` stood."""

    def __init__(self, model: Any, experts: Experts, kept: Collection[int]) -> None:
        self.on_load: Callable[[], object] | None = None
        self._model = model
        self._experts = experts
        self._kept = kept  # layers whose experts are in this process
        self._loaded: dict[str, _Loaded] = {}  # by PEFT's name for each
        self._read: set[str] = set()  # the digests of all that were read from a folder
        self._layers: list[Any] = []  # that PEFT has wrapped

    def __call__(self, peft_model_id: Any = None, adapter_name: str | None = None, *rest: Any, **options: Any) -> Any:
        refuse_routed_tensors(options.get("adapter_state_dict") or (rest[1:2] or [None])[0] or ())
        adapter = None if peft_model_id is None else _open(str(peft_model_id), options)
        digest = adapter.digest() if adapter else ""
        if adapter and adapter.routed_layers:
            require_unadapted(self._kept, adapter.routed_layers, str(peft_model_id))
            _require_merged(self._experts.describe(), digest, f"{peft_model_id} adapts the experts")
        if self.on_load:
            self.on_load()
        self._read.add(digest)
        if adapter and all(
            map(is_routed, adapter.tensors.files)
        ):  # PEFT would complain that it finds nothing to adapt.
            return None
        result = type(self._model).load_adapter(self._model, peft_model_id, adapter_name, *rest, **options)
        name = adapter_name or "default"
        self._loaded[name] = _Loaded(digest, bool(adapter and adapter.routed_layers), self._values(name))
        return result

    def watch(self) -> None:
        self._layers = [module for module in self._model.modules() if hasattr(module, "adapter_layer_names")]

    def switches(self) -> set[tuple[bool, tuple[str, ...]]]:
        """Whether adapters are off, and which are chosen, in the layers that `watch` found."""
        return {(layer.disable_adapters, tuple(layer.active_adapters)) for layer in self._layers}

    def has_served(self, served: Description) -> bool:
        """Whether the service's adapter is one that was loaded here."""
        return any(one.digest and one.digest == served.origin.adapter_digest for one in self._loaded.values())

    def require_as_served(self, served: Description) -> None:
        """That the engine applies the service's adapter and no other; or, if that has none, none for the experts."""
        self.watch()
        switches, origin = self.switches(), served.origin
        if origin.adapter_digest not in self._read:
            require_unadapted(self._kept, adapted_layers(served, self._kept), origin.adapter)
        known = getattr(self._model, "peft_config", {})
        active = sorted({name for is_off, names in switches if not is_off for name in names if name in known})
        loaded = {name: self._loaded[name] for name in active if name in self._loaded}
        for name, one in loaded.items():
            if one.changes_experts:
                _require_merged(served, one.digest, f"the engine's adapter {name!r} adapts the experts")
        if not origin.adapter_digest or not (active or origin.engine_needs_adapter):
            return
        same = [name for name, one in loaded.items() if one.digest == origin.adapter_digest]
        if unknown := [name for name in active if not (name in loaded and loaded[name].digest)]:
            has = f"has {unknown[0]!r} on, which cannot be identified since load_adapter did not read it from a folder"
        elif len(same) != 1 or active != same or len(switches) != 1:
            has = f"has {' and '.join(map(repr, active))} on" if active else "has none on"
        elif loaded[same[0]].values != self._values(same[0]):
            has = "has changed its own copy"
        else:
            return
        raise ConfigError(
            f"the service has merged the adapter {origin.adapter}, and the engine {has}; give the engine that one "
            "alone (from_pretrained's adapter=, a command's --adapter, or load_adapter, set_adapter and "
            "enable_adapters), or `update` the service to what the engine has"
        )

    def _values(self, adapter_name: str) -> list[object]:
        """In bfloat16, so that a cast of the model is no change."""
        own = (one for name, one in self._model.named_parameters() if f".{adapter_name}." in name and not one.is_meta)
        return [weight.detach().reshape(-1)[:SAMPLED_ITEMS].bfloat16().tolist() for weight in own]


def _require_merged(served: Description, digest: str, what: str) -> None:
    if served.origin.adapter_digest != digest:
        held = "another adapter" if served.origin.adapter_digest else "no adapter"
        raise ConfigError(f"{what}, where the service has {held}; {_REMEDY}")


def refuse_routed_tensors(names: Iterable[str]) -> None:
    if name := next(filter(is_routed, names), None):
        raise ConfigError(
            f"{name} is for routed experts, which cannot be changed from this process; if it is a "
            f"fine-tune's, serve or `update` to that checkpoint, and leave its routed experts out here; if it "
            f"is an adapter's, {_REMEDY}"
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
