"""Finds a checkpoint's quantisation settings, and asks its method's reader about each module."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moe_cluster.checkpoint.config import Config, read_json
from moe_cluster.checkpoint.methods import COMMON_KEYS, METHODS
from moe_cluster.checkpoint.scheme import READABLE, Declared, Scheme, Unread
from moe_cluster.checkpoint.store import Store
from moe_cluster.errors import CheckpointError


@dataclass(frozen=True)
class Quantisation(Declared):
    where: str = "config.json"
    _schemes: dict[tuple[str, ...], Scheme] = field(default_factory=dict)  # The settings may name every expert.

    @classmethod
    def read(cls, store: Store, config: Config) -> "Quantisation":
        """From the config, and the files that ModelOpt and GPTQ write beside it."""
        settings, where = config.get("quantization_config") or config.get("compression_config") or {}, config.where
        if not isinstance(settings, dict):
            raise config.error(f"the quantisation is an unnamed method, which moe-cluster does not read; {READABLE}")
        if modelopt := read_json(store, "hf_quant_config.json"):
            where = where if settings else store.where("hf_quant_config.json")
            own = modelopt.get("quantization", modelopt)
            if not isinstance(own, dict):
                raise CheckpointError(f"{store.where('hf_quant_config.json')}: it has no settings; download it again")
            settings = {"quant_method": "modelopt", **own, **settings}
        elif not settings and (gptq := read_json(store, "quantize_config.json")):
            settings, where = {"quant_method": "gptq", **gptq}, store.where("quantize_config.json")
        if expert_dtype := config.get("expert_dtype"):
            settings = {"quant_method": "fp8", "expert_dtype": expert_dtype, **settings}
        dtype: Any = config.get("dtype") if config.get("dtype") in ("float16", "float32") else "bfloat16"
        given = {key: value for key, value in settings.items() if value not in (None, {}, [], "")}
        return cls(given, dtype, where=where)

    def scheme(self, modules: Sequence[str]) -> Scheme:
        """`modules` are names that one module may have: parts of a model may have schemes of their own."""
        names = tuple(modules)
        if names not in self._schemes:
            self._schemes[names] = self._read_scheme(names) if self.settings else Scheme()
        return self._schemes[names]

    def _read_scheme(self, modules: Sequence[str]) -> Scheme:
        method = str(self.settings.get("quant_method", "an unnamed method")).lower()
        try:
            if method not in METHODS:
                raise Unread(method)
            read, keys = METHODS[method]
            if "quant_algo" in self.settings:  # ModelOpt keeps the settings of a checkpoint that it starts from.
                read, own_keys = METHODS["modelopt"]
                keys = f"{keys} {own_keys}"
            self.note_unknown(self.settings, f"{keys} {COMMON_KEYS}")
            scheme = read(self, modules)
        except Unread as error:
            cause = str(error)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError, re.error):
            cause = f"{method} with settings that are not understood"
        else:
            return replace(scheme, method=scheme.method or method)
        raise CheckpointError(f"{self.where}: the quantisation is {cause}, which moe-cluster does not read; {READABLE}")
