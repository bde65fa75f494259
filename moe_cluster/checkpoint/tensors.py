"""Finds tensors in safetensors files, and reads parts of them.

The safetensors library needs a whole local file, and has no NumPy form for bfloat16 or FP8.
"""

import json
import logging
import math
import mmap
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from moe_cluster.checkpoint.config import LFS_POINTER, read_json
from moe_cluster.checkpoint.files import unreadable
from moe_cluster.checkpoint.stamps import Stamp
from moe_cluster.checkpoint.store import Store
from moe_cluster.errors import CheckpointError

log = logging.getLogger(__name__)

DTYPES: dict[str, type] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": np.uint8,
    "I8": np.int8,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
}
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_LARGEST_HEADER = 100_000_000  # the format's own limit
_counting = threading.Lock()


@dataclass(frozen=True)
class Tensor:
    name: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int  # in bytes


class Range(NamedTuple):
    file: str
    start: int
    stop: int


# What this thread has fetched ahead, and from whose files.
_fetched: ContextVar[tuple[tuple["Tensors", Range, bytes], ...]] = ContextVar("fetched", default=())


def merge_neighbours(ranges: Iterable[Range]) -> list[Range]:
    merged: list[Range] = []
    for one in sorted(ranges):
        if merged and merged[-1].file == one.file and one.start <= merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(one.stop, merged[-1].stop))
        elif one.start < one.stop:
            merged.append(one)
    return merged


class Tensors:
    """A checkpoint's tensors by name. A file's header is read when one of its tensors is first wanted."""

    def __init__(self, store: Store, single: str = SINGLE) -> None:
        self.store = store
        self.bytes_read = 0  # of tensors, by this process
        self.stamps: dict[str, Stamp] = {}  # by file, from before its header was read
        self._headers: dict[str, dict[str, Tensor]] = {}
        # A cached index is answer enough: asking the hub about a single file would need the network.
        only_index_cached = store.local_path(INDEX) and not store.local_path(single)
        if not only_index_cached and store.size(single) is not None:
            self._listing = single
            self.files = dict.fromkeys(self._header(single), single)
            if single == SINGLE and (index_path := store.local_path(INDEX)) and index_path.exists():
                log.warning("%s is read, as transformers does, and %s is not", store.where(SINGLE), INDEX)
            return
        self._listing, index = INDEX, read_json(store, INDEX)
        if index is None:
            remedy = "only safetensors weights are read, so download or convert them (or try --load-format dummy)"
            raise CheckpointError(f"{store.where(SINGLE)}: no such file, nor {INDEX}; {remedy}")
        if not isinstance(index.get("weight_map"), dict):
            raise CheckpointError(f"{store.where(INDEX)}: it has no weight_map; download it again")
        self.files = {name: str(file) for name, file in index["weight_map"].items()}

    def __getstate__(self) -> dict[str, object]:
        """A host that is sent the model counts its own reads, and not the sender's samples for the digests."""
        return vars(self) | {"bytes_read": 0}

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def __getitem__(self, name: str) -> Tensor:
        file = self.files.get(name)
        if file is None or name not in self._header(file):
            raise self.missing(name, file)
        return self._header(file)[name]

    def missing(self, what: str, file: str | None = None) -> CheckpointError:
        remedy = "download the checkpoint again, and check that its config.json belongs to it"
        return CheckpointError(f"{self.store.where(file or self._listing)}: it lacks the tensor {what}; {remedy}")

    def conflict(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.store.where(self._listing)}: {cause}")

    def error(self, tensor: Tensor, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.store.where(tensor.file)}: {tensor.name} {cause}")

    def read_headers(self, files: Iterable[str]) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._header, files))

    def is_remote(self, file: str) -> bool:
        return self.store.local_path(file) is None

    @contextmanager
    def fetching(self, ranges: Iterable[Range]) -> Iterator[None]:
        """Fetches these from a remote store, neighbours in one request. This thread's reads then use them."""
        merged = (one for one in merge_neighbours(ranges) if self.is_remote(one.file))
        before = _fetched.set(tuple((self, one, self.store.read(*one)) for one in merged))
        try:
            yield
        finally:
            _fetched.reset(before)

    def read(self, tensor: Tensor, shape: tuple[int, int, int], part: tuple[int, slice, slice]) -> np.ndarray:
        """`tensor.reshape(shape)[part]`."""
        dtype, (_, height, width) = np.dtype(DTYPES[tensor.dtype]), shape
        rows, columns = range(height)[part[1]], range(width)[part[2]]
        start = tensor.start + ((part[0] * height + rows.start) * width + columns.start) * dtype.itemsize
        span = ((len(rows) - 1) * width + len(columns)) * dtype.itemsize
        size, strides = (len(rows), len(columns)), (width * dtype.itemsize, dtype.itemsize)
        path = self.store.local_path(tensor.file) if len(rows) > 1 and len(columns) < width else None
        if path is None:  # a remote store would charge a request for each row, so the gaps come too
            array, count = np.ndarray(size, dtype, self._bytes(tensor.file, start, start + span), 0, strides), span
        else:
            skip = start % mmap.ALLOCATIONGRANULARITY
            try:
                with path.open("rb") as file:
                    pages = mmap.mmap(file.fileno(), skip + span, offset=start - skip, access=mmap.ACCESS_READ)
            except (OSError, ValueError) as error:
                raise unreadable(path, error) from error
            array = np.ndarray(size, dtype, pages, skip, strides).copy()
            count = array.nbytes
        with _counting:
            self.bytes_read += count
        return array

    def has_same_header(self, file: str) -> bool:
        return _read_header(self.store, file) == self._headers[file]

    def _bytes(self, file: str, start: int, stop: int) -> bytes | memoryview:
        for owner, held, data in _fetched.get():
            if owner is self and held.file == file and held.start <= start and stop <= held.stop:
                return memoryview(data)[start - held.start : stop - held.start]
        return self.store.read(file, start, stop)

    def _header(self, file: str) -> dict[str, Tensor]:
        if file not in self._headers:
            if self.store.size(file) is not None:
                self.stamps[file] = self.store.stamp(file)
            self._headers[file] = _read_header(self.store, file)
        return self._headers[file]


def _read_header(store: Store, file: str) -> dict[str, Tensor]:
    def fault(cause: str, remedy: str = "download it again") -> CheckpointError:
        return CheckpointError(f"{store.where(file)}: {cause}; {remedy}")

    size = store.size(file)
    if size is None:
        raise fault("this shard is missing", "download it")
    opening = store.read(file, 0, min(size, len(LFS_POINTER))) if size else b""
    if opening == LFS_POINTER:
        raise fault("a Git LFS pointer, not the weights", "run `git lfs pull`")
    data_start = 8 + int.from_bytes(opening[:8], "little")
    if data_start > _LARGEST_HEADER:
        raise fault("not a safetensors file")
    if data_start >= size:
        raise fault(f"truncated inside its header, at {size} bytes")
    tensors, end = {}, data_start
    try:
        for name, entry in json.loads(store.read(file, 8, data_start)).items():
            if name == "__metadata__":
                continue
            first, last = entry["data_offsets"]
            tensor = tensors[name] = Tensor(
                name, file, entry["dtype"], tuple(entry["shape"]), data_start + first, last - first
            )
            end = max(end, data_start + last)
            if (
                tensor.dtype in DTYPES
                and last - first != math.prod(tensor.shape) * np.dtype(DTYPES[tensor.dtype]).itemsize
            ):
                raise fault(f"its header gives {name} a size that does not fit its shape")
    except (ValueError, TypeError, KeyError, AttributeError):
        raise fault("its safetensors header is damaged") from None
    if size < end:
        raise fault(f"truncated: {size} of {end} bytes")
    return tensors
