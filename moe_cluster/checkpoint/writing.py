"""Writes safetensors files a piece at a time. The safetensors library needs all of a file's tensors in memory."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from moe_cluster.checkpoint.tensors import INDEX, SINGLE


class HeaderEntry(NamedTuple):
    """A tensor in a header."""

    dtype: str
    shape: tuple[int, ...]
    size: int  # in bytes


class Shard:
    """A file whose header is written at once. Any thread may then fill in its tensors."""

    def __init__(self, path: Path, entries: Mapping[str, HeaderEntry]) -> None:
        self.path, self.entries, self._starts, end = path, entries, {}, 0
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        # The widest items come first, so that every tensor is aligned.
        for name in sorted(entries, key=lambda name: (-_item_bits(entries[name].dtype), name)):
            dtype, shape, size = entries[name]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
            self._starts[name], end = end, end + size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._data = path.write_bytes(len(text).to_bytes(8, "little") + text)

    def write(self, name: str, data: bytes | memoryview, offset: int = 0) -> None:
        assert offset + len(data) <= self.entries[name].size
        with self.path.open("r+b") as file:
            file.seek(self._data + self._starts[name] + offset)
            file.write(data)


def write_index(folder: Path, shards: list[Shard]) -> None:
    if [shard.path.name for shard in shards] != [SINGLE]:
        files = {name: shard.path.name for shard in shards for name in shard.entries}
        size = sum(entry.size for shard in shards for entry in shard.entries.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": dict(sorted(files.items()))})


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _item_bits(dtype: str) -> int:
    """From a name such as BF16 or F8_E4M3."""
    return int("".join(filter(str.isdigit, dtype.partition("_")[0])) or 8)
