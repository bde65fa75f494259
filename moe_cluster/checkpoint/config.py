"""A model's `config.json`, whichever release of transformers spelt it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moe_cluster.checkpoint.store import Store
from moe_cluster.errors import CheckpointError

LFS_POINTER = b"version https://git-lfs"
_SPELLINGS = (("num_local_experts", "num_experts", "n_routed_experts"), ("dtype", "torch_dtype"))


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

    @classmethod
    def read(cls, store: Store) -> "Config":
        values, where = read_json(store, "config.json"), store.where("config.json")
        if values is None:
            raise CheckpointError(f"{where}: no such file; give the folder that holds the model's config.json")
        text = values.get("text_config")
        nested = {key: value for key, value in text.items() if value is not None} if isinstance(text, dict) else {}
        return cls({**values, **nested}, where)

    def get(self, key: str, default: Any = None) -> Any:
        spellings = next((group for group in _SPELLINGS if key in group), (key,))
        found = [self.values[name] for name in spellings if self.values.get(name) is not None]
        if found:
            return found[0]
        return default if key in self.values else self.defaults.get(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._typed(key, default, (int,), "a whole number"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._typed(key, default, (int, float), "a number"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._typed(key, default, (bool, int), "true or false"))

    def items(self, key: str) -> list[Any] | None:
        return None if self.get(key) is None else list(self._typed(key, None, (list,), "a list"))

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.where}: {cause}")

    def _typed(self, key: str, default: Any, kinds: tuple[type, ...], expected: str) -> Any:
        value = self.get(key, default)
        if type(value) not in kinds:
            found = "is missing" if value is None else f"is {json.dumps(value)}"
            raise self.error(f"{key} {found}; set it to {expected}")
        return value
