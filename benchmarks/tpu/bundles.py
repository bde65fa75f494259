"""How busy the expert kernel keeps a v6e's MXUs, read from the compiler's final instruction bundles.

    python -m benchmarks.tpu.bundles [--model NAME] [--format FORMAT] [--rows N] [--tokamax]

Prints each innermost loop. A bundle is one cycle when nothing stalls; waits for DMAs are not counted.
"""

import argparse
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.tpu.models import MODELS, in_format
from moe_cluster.checkpoint.quantize import TARGETS
from moe_cluster.formats import WeightFormat
from moe_cluster.kernels.contract import Routes
from moe_cluster.layer import abstract_weights, make_mesh, make_plan
from moe_cluster.layer.offline import absent_devices
from moe_cluster.spec import LayerSpec, MeshShape

FORMATS = {"bfloat16": WeightFormat(), **TARGETS}
_EXPERTS = 8
_BUNDLE = re.compile(r"^ *(0x[0-9a-f]+|0) +(\w\w)?: +(>*) *\{", re.MULTILINE)

Program = tuple[str, Callable[..., Any], list[Any]]  # a title, a function and its abstract arguments


@dataclass(frozen=True)
class Loop:
    bundles: int
    mxu_share: float


def innermost_loops(listing: str, utilisation: str) -> Iterator[Loop]:
    """The listing marks each bundle with one `>` for every loop around it, and a loop's first with `LB`."""
    header, table = utilisation.split("== UTILIZATION:\n")
    slots = int(header.splitlines()[2].split()[0])
    used = [int(line.split()[0]) for line in table.splitlines() if line.strip()]
    bundles = [(int(address, 16), label, len(depth)) for address, label, depth in _BUNDLE.findall(listing)]
    for index, (start, label, depth) in enumerate(bundles):
        if label == "LB":
            # A branch's delay slots carry no marks, and count as the loop's own.
            rest = (b for b in bundles[index + 1 :] if b[1] == "LB" or 0 < b[2] != depth)
            end, _, next_depth = next(rest, (len(used), "", 0))
            if next_depth <= depth:
                yield Loop(end - start, sum(used[start:end]) / (slots * (end - start)))


def expert_kernel(spec: LayerSpec, rows: int) -> Iterator[Program]:
    plan = make_plan(spec, _one_chip())
    stacks = abstract_weights(plan).experts
    weights = jax.tree.map(lambda leaf: _shaped((_EXPERTS, *leaf.shape[2:]), leaf.dtype), stacks)
    routes = Routes(_shaped((_EXPERTS * rows, 1), jnp.int32), _shaped((_EXPERTS * rows, 1), jnp.float32))
    arguments = [_shaped((_EXPERTS * rows, spec.hidden), jnp.bfloat16), routes, weights]
    yield "expert kernel", partial(plan.kernel.experts, spec=spec.experts), arguments


def tokamax_kernels(spec: LayerSpec, rows: int) -> Iterator[Program]:
    import tokamax

    for implementation in ("mosaic", "mosaic_tpu_v2"):
        for name, shape in (
            ("gate and up", (spec.hidden, 2 * spec.experts.width)),
            ("down", (spec.experts.width, spec.hidden)),
        ):
            arguments = [
                _shaped((_EXPERTS * rows, shape[0]), jnp.bfloat16),
                _shaped((_EXPERTS, *shape), jnp.bfloat16),
                _shaped((_EXPERTS,), jnp.int32),
            ]
            yield (
                f"tokamax {implementation}, {name}",
                partial(tokamax.ragged_dot, implementation=implementation),
                arguments,
            )


def _one_chip() -> jax.sharding.Mesh:
    return make_mesh(MeshShape(), absent_devices("v6e", "2x2")[:1])


def _shaped(shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=NamedSharding(_one_chip(), PartitionSpec()))


def report(title: str, function: Callable[..., Any], arguments: list[Any], dumps: Path) -> None:
    """Compiles `function`, and prints the loops of its one program with matrix products."""
    with jax.sharding.use_abstract_mesh(_one_chip().abstract_mesh):
        jax.jit(function).lower(*arguments).compile()
    for table in dumps.glob("*final_hlo-static-per-bundle-utilization.txt"):
        program = re.sub(r"-\d+-final_hlo.*", "", table.name)
        (listing,) = (path for path in dumps.glob(f"{program}-*-final_bundles.txt") if "analysis" not in path.name)
        loops = list(innermost_loops(listing.read_text(), table.read_text()))
        if any(loop.mxu_share for loop in loops):
            for loop in loops:
                print(f"{title}: {loop.bundles} bundles, {loop.mxu_share:.1%} of MXU slots")
    for path in dumps.iterdir():
        path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="Qwen3-235B")
    parser.add_argument("--format", choices=FORMATS, default="bfloat16")
    parser.add_argument("--rows", type=int, default=512, help="of each expert")
    parser.add_argument("--tokamax", action="store_true", help="its grouped matmuls instead, in bfloat16")
    options = parser.parse_args()
    spec = in_format(MODELS[options.model], FORMATS[options.format])
    with tempfile.TemporaryDirectory() as dumps:
        os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={dumps} --xla_jf_dump_llo_text=true"
        for program in (tokamax_kernels if options.tokamax else expert_kernel)(spec, options.rows):
            report(*program, Path(dumps))


if __name__ == "__main__":
    main()
