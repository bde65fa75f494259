"""What the digest adds to loading granite from the page cache. `python -m benchmarks.digests`"""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from huggingface_hub import snapshot_download

import moe_cluster
from benchmarks.timing import GRANITE, print_table
from moe_cluster.checkpoint.digest import HashingReader

MESHES = "data=1", "model=2"


def seconds_to_load(folder: str, mesh: str, hashed: bool) -> float:
    def unhashed(_: object, read: Callable[[slice], Any], spec: object, width: slice, row: int) -> Any:
        return read(width)

    with ExitStack() as stack:
        if not hashed:
            stack.enter_context(mock.patch.object(HashingReader, "_strips", unhashed))
        started = time.perf_counter()
        experts = moe_cluster.load(folder, mesh=mesh)
        seconds = time.perf_counter() - started
    experts.close()
    return seconds


def main() -> None:
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    folder = snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])
    table = []
    for mesh in MESHES:
        turns = [[seconds_to_load(folder, mesh, hashed) for hashed in (False, True)] for _ in range(7)]
        without, hashed = map(statistics.median, zip(*turns, strict=True))
        table.append([mesh, f"{without:.2f}", f"{hashed:.2f}", f"{hashed / without - 1:.0%}"])
    print_table(["Mesh", "Loading without the digest, s", "With it", "Added"], table)


if __name__ == "__main__":
    main()
