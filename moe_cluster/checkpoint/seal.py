"""Holds a model's first reading to the files that it was opened on, in whichever process that is done.

After every read, the files' stamps are compared with those from the opening. If they are equal, so were the bytes all
through the read. Later readings need none of this, since they are held to the first one's hashes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from moe_cluster.checkpoint.digest import changed
from moe_cluster.checkpoint.stamps import Stamp
from moe_cluster.checkpoint.tensors import Tensors
from moe_cluster.errors import CheckpointError
from moe_cluster.weights import Expert, LayerReader, RouterWeights

Result = TypeVar("Result")
Sample = TypeVar("Sample")
_ATTEMPTS = 3


class File(NamedTuple):
    tensors: Tensors
    name: str

    @property
    def where(self) -> str:
        return self.tensors.store.where(self.name)

    def stamp(self) -> Stamp:
        return self.tensors.store.stamp(self.name)


class Seal(Generic[Sample]):
    """Of some files. `take_sample` looks at them as they are now."""

    def __init__(self, files: Sequence[File], take_sample: Callable[[], Sample]) -> None:
        self.files = files
        self._take_sample = take_sample
        self._opened = self._accepted = [file.tensors.stamps[file.name] for file in files]
        self._sample: Sample | None = None

    @property
    def needs_sample(self) -> bool:
        """Whether another machine sees other stamps on the same files."""
        return not all(stamp.portable for stamp in self._opened)

    def sample(self) -> Sample:
        """Of the files as they were opened."""
        if self._sample is None:
            self._sample = self.read(self._take_sample)
        return self._sample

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
        raise changed(names(self.files), "it keeps changing")

    def recheck_uncertain(self) -> None:
        """Where equal stamps prove nothing, the bytes are looked at again."""
        if uncertain := [file for file, stamp in zip(self.files, self._opened, strict=True) if not stamp.certain]:
            self._accept(uncertain)

    def _stamps(self) -> list[Stamp]:
        return [file.stamp() for file in self.files]

    def _accept(self, suspects: Sequence[File]) -> None:
        """Takes the files' present stamps as good, or raises."""
        stamps, unproven = self._stamps(), []
        for file, old, new in zip(self.files, self._accepted, stamps, strict=True):
            if new == old and file not in suspects:
                continue
            if old.portable or self._sample is None:
                raise changed(file.where, "its store has another version of it")
            if old.written and new.written and old.written[0] == new.written[0] and old.written != new.written:
                raise changed(file.where, "it has been written to")
            if not file.tensors.has_same_header(file.name):
                raise changed(file.where, "its header differs")
            unproven.append(file)  # Another machine's copy or mount, or a file whose owner, mode or links have changed.
        if unproven and self._take_sample() != self._sample:
            raise changed(names(unproven), "its weights differ")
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


def names(files: Sequence[File]) -> str:
    return " or ".join(file.where for file in files)
