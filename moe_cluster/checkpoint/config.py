"""A model's `config.json`, whichever release of transformers spelt it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moe_cluster.checkpoint.store import Store
from moe_cluster.errors import CheckpointError

LFS_POINTER = b"version https://git-lfs"
_LARGEST = 3e38  # that float32 holds
_SPELLINGS = (
    ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    ("dtype", "torch_dtype"),
    ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts"),
    ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    ("norm_topk_prob", "moe_renormalize", "norm_expert_weight", "route_norm"),
    ("n_group", "num_expert_group"),
    ("scoring_func", "score_func", "score_function", "moe_router_activation_func", "expert_selection_fn"),
    (
        "routed_scaling_factor",
        "moe_routed_scaling_factor",
        "route_scale",
        "router_scaling_factor",
        "moe_router_scaling_factor",
    ),
    ("use_expert_bias", "use_routing_bias", "use_moe_router_bias", "moe_router_enable_expert_bias"),
    ("first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "dense_mlp_idx"),
    ("swiglu_limits", "expert_swiglu_limit_list"),
    ("swiglu_limits_shared", "share_expert_swiglu_limit_list"),
    ("share_expert_dim", "share_expert_dims"),
    ("moe_latent_size", "routed_expert_hidden_size"),
)


def read_json(store: Store, name: str) -> dict[str, Any] | None:
    """None if there is no such file."""
    size = store.size(name)
    if size is None:
        return None
    data = store.read(name, 0, size) if size else b""
    if data.startswith(LFS_POINTER):
        raise CheckpointError(f"{store.where(name)}: a Git LFS pointer, not the file itself; run `git lfs pull`")
    try:
        value = json.loads(data)  # from bytes, which takes care of byte-order marks
    except ValueError as error:
        raise CheckpointError(f"{store.where(name)}: not valid JSON ({error}); mend it or download it again") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{store.where(name)}: expected a JSON object; mend it or download it again")
    return value


@dataclass(frozen=True)
class Config:
    """The text model's settings. A key that is null counts as absent."""

    values: Mapping[str, Any]
    where: str = "config.json"
    defaults: Mapping[str, Any] = field(default_factory=dict)
    layer: int | None = None  # With one, a list where a number is wanted holds a number for each layer.
    asked: set[str] = field(default_factory=set, compare=False)  # the keys that have been read

    @classmethod
    def read(cls, store: Store) -> "Config":
        values, where = read_json(store, "config.json"), store.where("config.json")
        if values is None:
            raise CheckpointError(
                f"{where}: no such file; give the folder that holds the model's config.json (GGUF is not read)"
            )
        return cls.of(values, where)

    @classmethod
    def of(cls, values: Mapping[str, Any], where: str) -> "Config":
        """Lifts the text model's settings out of those that wrap them."""
        for key in ("thinker_config", "text_config", "ffn_config"):
            if isinstance(nested := values.get(key), dict):
                values = {**values, **{key: value for key, value in nested.items() if value not in (None, "")}}
        return cls(values, where)

    def of_layer(self, layer: int) -> "Config":
        """With that layer's entry of `per_layer_config`."""
        entries = self.values.get("per_layer_config") or {}
        if not isinstance(entries, dict) or not all(
            str(n).isdecimal() and isinstance(entries[n], dict) for n in entries
        ):
            raise self.error("per_layer_config must map layers' numbers to their settings; mend it")
        own: dict[str, Any] = next((settings for number, settings in entries.items() if int(number) == layer), {})
        replaced = {name for key in own for name in spellings(key)}
        kept = {key: value for key, value in self.values.items() if key not in replaced}
        return Config(kept | own, self.where, self.defaults, layer)

    def get(self, key: str, default: Any = None) -> Any:
        names = spellings(key)
        self.asked.add(names[0])
        found = [name for name in names if self.values.get(name) is not None]
        if not found:
            return default if key in self.values else self.defaults.get(key, default)
        # The tensors settle the number of experts, and their own dtype.
        if names not in _SPELLINGS[:2] and (other := [n for n in found[1:] if self.values[n] != self.values[found[0]]]):
            both = " but ".join(f"{name} is {json.dumps(self.values[name])}" for name in (found[0], other[0]))
            raise self.error(f"{both}, and they mean the same; remove the wrong one")
        return self.values[found[0]]

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._typed(key, default, (int,), "a whole number"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._typed(key, default, (int, float), "a finite number"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._typed(key, default, (bool, int), "true or false"))

    def items(self, key: str) -> list[Any] | None:
        return None if self.get(key) is None else list(self._typed(key, None, (list,), "a list"))

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.where}: {cause}")

    def _typed(self, key: str, default: Any, kinds: tuple[type, ...], expected: str) -> Any:
        value = self.get(key, default)
        if type(value) is list and list not in kinds and self.layer is not None and self.layer < len(value):
            value = default if value[self.layer] is None else value[self.layer]
        if type(value) not in kinds or (type(value) in (int, float) and not abs(value) < _LARGEST):
            found = "is missing" if value is None else f"is {json.dumps(value)}"
            raise self.error(f"{self.spelling(key)} {found}; set it to {expected}")
        return value

    def spelling(self, key: str) -> str:
        """The key as this config has it."""
        return next((name for name in spellings(key) if self.values.get(name) is not None), key)


def spellings(key: str) -> tuple[str, ...]:
    return next((group for group in _SPELLINGS if key in group), (key,))
