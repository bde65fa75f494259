"""Holds a model to the files that it was opened on, in whichever process reads them later.

After every read, the stamps of the layer's files are compared with those from the opening. If they are equal, so
were the bytes all through the read. Another stamp is accepted only on the evidence that `Seal._accept` lists.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from moe_cluster.checkpoint.digest import Digests
from moe_cluster.checkpoint.stamps import Stamp
from moe_cluster.checkpoint.tensors import Tensors
from moe_cluster.errors import CheckpointError
from moe_cluster.weights import Expert, LayerReader, RouterWeights

Result = TypeVar("Result")
HASHED_BYTES = 32 << 20  # Files that are this small, all together, are hashed whole when they are opened.
_ATTEMPTS = 3


class File(NamedTuple):
    tensors: Tensors
    name: str

    @property
    def where(self) -> str:
        return self.tensors.store.where(self.name)

    def stamp(self) -> Stamp:
        return self.tensors.store.stamp(self.name)

    def hash(self) -> str:
        store = self.tensors.store
        return hashlib.sha256(store.read(self.name, 0, store.size(self.name) or 0)).hexdigest()


def hash_small_files(files: Sequence[File]) -> dict[File, str]:
    """Of those whose stamp can change while their bytes do not."""
    unsure = [file for file in files if not file.tensors.stamps[file.name].portable]
    small = sum(file.tensors.store.size(file.name) or 0 for file in unsure) <= HASHED_BYTES
    return {file: file.hash() for file in unsure if small}


class Seal:
    """One layer's files. `sample` digests the layer from the files as they are now."""

    def __init__(self, files: Sequence[File], hashes: Mapping[File, str], sample: Callable[[], Digests]) -> None:
        self.files, self._sample = files, sample
        self._opened = self._accepted = [file.tensors.stamps[file.name] for file in files]
        self._hashes = [hashes.get(file) for file in files]
        self._sampled: Digests | None = None

    @property
    def needs_sample(self) -> bool:
        return any(not stamp.portable and not known for stamp, known in zip(self._opened, self._hashes, strict=True))

    def digests(self) -> Digests:
        if self._sampled is None:
            self._sampled = self.read(self._sample)
        return self._sampled

    def read(self, read: Callable[[], Result]) -> Result:
        """What `read` returns from the files as they were opened."""
        for _ in range(_ATTEMPTS):
            before = self._accepted
            try:
                result = read()
            except CheckpointError:  # Other bytes explain any fault, and are the better one to report.
                if self._stamps() == before:
                    raise
            else:
                if self._stamps() == before:
                    return result
            self._accept([file for file, stamp in zip(self.files, before, strict=True) if file.stamp() != stamp])
        raise _changed(self.files, "it keeps changing")

    def recheck_uncertain(self) -> None:
        """Where equal stamps prove nothing, the bytes are looked at again."""
        if uncertain := [file for file, stamp in zip(self.files, self._opened, strict=True) if not stamp.certain]:
            self._accept(uncertain)

    def proofs(self) -> list[set[str]]:
        """For each file, names that no other bytes have."""
        return [
            {
                name
                for name in (stamp.certain and stamp.version, known or file.tensors.store.checksum(file.name))
                if name
            }
            for file, stamp, known in zip(self.files, self._opened, self._hashes, strict=True)
        ]

    def _stamps(self) -> list[Stamp]:
        return [file.stamp() for file in self.files]

    def _accept(self, suspects: Sequence[File]) -> None:
        """Takes the files' present stamps as good, or raises."""
        stamps, unproven = self._stamps(), []
        for file, old, new, known in zip(self.files, self._accepted, stamps, self._hashes, strict=True):
            if new == old and file not in suspects:
                continue
            if known:
                if file.hash() != known or not file.tensors.has_same_header(file.name):
                    raise _changed([file], "its bytes differ")
            elif old.portable or self._sampled is None:
                raise _changed([file], "its store has another version of it")
            elif old.written and new.written and old.written[0] == new.written[0] and old.written != new.written:
                raise _changed([file], "it has been written to, and is too large to have been hashed whole")
            elif not file.tensors.has_same_header(file.name):
                raise _changed([file], "its header differs")
            else:  # Another machine's copy or mount, or a file whose owner, mode or links have changed.
                unproven.append(file)
        if unproven and self._sample() != self._sampled:
            raise _changed(unproven, "its weights differ")
        self._accepted = stamps


@dataclass(frozen=True)
class SealedReader:
    """A `LayerReader` that returns what was there when the model was opened, or raises `CheckpointError`."""

    reader: LayerReader
    seal: Seal

    def router(self) -> RouterWeights[np.ndarray]:
        return self.seal.read(self.reader.router)

    def expert(self, index: int, width: slice) -> Expert:
        return self.seal.read(lambda: self.reader.expert(index, width))

    def shared(self, width: slice) -> Expert:
        return self.seal.read(lambda: self.reader.shared(width))


def _changed(files: Sequence[File], evidence: str) -> CheckpointError:
    remedy = "put the old file back as it was, or serve the new one with `moe-cluster update` or a restart"
    names = " or ".join(file.where for file in files)
    return CheckpointError(f"{names}: it has changed since the model was opened ({evidence}); {remedy}")
