"""Each case's kernels as they were last seen with this JAX, and whether the TPU compiler has accepted those kernels.

A line of the file is `CASE | KERNEL:FINGERPRINT ... | compiled`, or `| lowered`.

A fingerprint covers a kernel's Mosaic body without source locations, and its compiler options, but not the XLA program
around it. CI lowers five published cases and every variant on both versions of JAX, and `make test-exhaustive` lowers
them all on the older.
"""

from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks.tpu.lowering import LoweredLayer

PATH = Path(__file__).parent / "records" / f"jax-{jax.__version__}.txt"
XLA_ALONE = "no kernel"


class Entry(NamedTuple):
    fingerprints: str
    state: str  # "compiled" or "lowered"


def fingerprints(layer: LoweredLayer) -> str:
    return " ".join(f"{kernel.name}:{kernel.fingerprint}" for kernel in layer.kernels) or XLA_ALONE


def read(path: Path) -> dict[str, Entry]:
    lines = (line.split(" | ") for line in path.read_text().splitlines()) if path.exists() else ()
    return {case: Entry(*rest) for case, *rest in lines}


def write(path: Path, entries: dict[str, Entry]) -> None:
    path.write_text("".join(f"{case} | {' | '.join(entry)}\n" for case, entry in sorted(entries.items())))
