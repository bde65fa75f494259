"""Compiles every path for every chip, published layer, weight format and bucket. Needs libtpu, and no TPU.

    python -m benchmarks.tpu.matrix [--only WORD ...] [--tokens N ...] [--results FILE] [--seconds N] [--list]

Each result is appended to FILE as a line of JSON, and a case that FILE already shows as passed with this JAX is
skipped. The exit status is 0 only when every chosen case has passed.
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from benchmarks.tpu.models import MODELS, in_format
from moe_cluster.layer import Choices, Plan, make_mesh, make_plan
from moe_cluster.layer.offline import absent_devices, compile_layer
from moe_cluster.spec import LayerSpec, MeshShape

SLICES = {"v5e": "4x4", "v5p": "2x2x4", "v6e": "4x4", "v7x": "2x2x2"}  # 16 devices each
PATHS = {
    "fused_ep": Choices("fused_ep"),
    "gmm_ep-all_to_all": Choices("gmm_ep", "all_to_all"),
    "gmm_tp": Choices("gmm_tp"),
    "gmm_ep-gather": Choices("gmm_ep", "gather"),
}
BUCKETS = (128, 2048)  # decode and prefill


@dataclass(frozen=True)
class Case:
    chip: str
    topology: str
    model: str
    spec: LayerSpec
    path: str
    tokens: int

    @property
    def words(self) -> tuple[str, ...]:
        return self.chip, self.topology, self.model, self.spec.experts.formats.gate.element, self.path, str(self.tokens)

    def __str__(self) -> str:
        return " ".join(self.words)

    def plan(self) -> Plan:
        """On the default mesh, except that `fused_ep` cannot put spare devices on `model` and replicates instead."""
        devices = absent_devices(self.chip, self.topology)
        shape = MeshShape.default(len(devices), self.spec.num_experts)
        if self.path == "fused_ep":
            shape = replace(shape, data=shape.model, model=1)
        return make_plan(self.spec, make_mesh(shape, devices), PATHS[self.path])


def cases(buckets: Sequence[int] = BUCKETS) -> Iterator[Case]:
    layers = [
        (model, spec) for model, shipped in MODELS.items() for spec in dict.fromkeys((shipped, in_format(shipped)))
    ]
    for path, tokens, (chip, topology), layer in itertools.product(PATHS, buckets, SLICES.items(), layers):
        yield Case(chip, topology, *layer, path, tokens)
    for path in ("fused_ep", "gmm_ep-all_to_all"):
        yield Case("v6e", "16x16", "DeepSeek-V3", MODELS["DeepSeek-V3"], path, 8192)


def run(case: Case) -> dict[str, object]:
    try:
        return {"temp_bytes": compile_layer(case.plan(), case.tokens).temp_bytes}
    except Exception as error:  # the compiler's failures have no common class, and the other cases should still run
        return {"error": f"{type(error).__name__}: {error}"[:2000]}


def passed(results: Path) -> set[str]:
    records = map(json.loads, results.read_text().splitlines() if results.exists() else [])
    latest = {record["case"]: record for record in records if record["jax"] == jax.__version__}
    return {case for case, record in latest.items() if "error" not in record}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="WORD", help="cases with all these words in their name"
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=BUCKETS, metavar="N", help="the buckets")
    parser.add_argument("--results", type=Path, default=Path("build/tpu-matrix.jsonl"), metavar="FILE")
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), metavar="N", help="start no case after this long"
    )
    parser.add_argument("--list", action="store_true", help="print the cases that are left, and stop")
    options = parser.parse_args()
    chosen = [case for case in cases(options.tokens) if set(options.only) <= set(case.words)]
    if not chosen:
        parser.error(f"no case has all of {options.only}; --list shows their names")
    done, deadline = passed(options.results), time.monotonic() + options.seconds
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for case in (case for case in chosen if str(case) not in done):
        if options.list:
            print(case)
        elif time.monotonic() < deadline:
            started, result = time.monotonic(), run(case)
            with options.results.open("a") as file:
                print(json.dumps({"case": str(case), "jax": jax.__version__, **result}), file=file)
            print(f"{case}: {result} in {time.monotonic() - started:.0f} s", flush=True)
    count = len(passed(options.results) & set(map(str, chosen)))
    print(f"{count} of {len(chosen)} cases have compiled with JAX {jax.__version__}")
    return int(count < len(chosen) and not options.list)


if __name__ == "__main__":
    sys.exit(main())
