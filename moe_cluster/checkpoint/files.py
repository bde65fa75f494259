"""Lists a folder, and reads exactly the bytes that were asked for, or says why not."""

import os
from pathlib import Path

from moe_cluster.errors import CheckpointError

DEPTH = 3  # of the deepest file that a model's loaders look for: a second tokenizer's further chat templates


def files_under(folder: Path) -> list[str]:
    paths = (path for depth in range(DEPTH) for path in folder.glob("*/" * depth + "*"))
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]


def read_file(path: str, start: int, stop: int) -> bytes:
    try:
        file = os.open(path, os.O_RDONLY)  # A digest makes thousands of short reads, and `open` takes longer than one.
        try:
            return exactly(os.pread(file, stop - start, start), stop - start, path)
        finally:
            os.close(file)
    except OSError as error:
        raise unreadable(Path(path), error) from error


def unreadable(path: Path, error: Exception) -> CheckpointError:
    cause = getattr(error, "strerror", None) or error
    return CheckpointError(f"{path}: {cause}; every host must be able to read the whole file at this path")


def exactly(data: bytes, size: int, where: str) -> bytes:
    if len(data) != size:
        remedy = "the file has changed, or its server ignores HTTP ranges"
        raise CheckpointError(f"{where}: asked for {size} bytes and got {len(data)}; {remedy}")
    return data
