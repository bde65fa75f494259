"""Times every feature through every interface, and prints the worst gaps first. `python -m benchmarks.survey`

A gap is a time over its yardstick's in the same run. Whole engines are timed by `benchmarks.model`.
"""

import argparse
import sys
from pathlib import Path

import jax

from benchmarks.survey import forms, interfaces, operations, options
from benchmarks.survey.gaps import Gap, Scope
from benchmarks.timing import print_table

PARTS = {"forms": forms.gaps, "options": options.gaps, "interfaces": interfaces.gaps, "operations": operations.gaps}
TOKENS, QUICK_TOKENS = [1, 3, 12, 50, 300, 3000], [1, 50]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.survey", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--quick", action="store_true", help=f"only {QUICK_TOKENS} tokens, and two forms")
    parser.add_argument("--models", nargs="+", type=Path, default=[], metavar="FOLDER", help="more forms: config.json")
    parser.add_argument("--worst", type=int, default=30, metavar="N", help="rows to print; all go to standard error")
    given = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    scope = Scope(given.tokens or (QUICK_TOKENS if given.quick else TOKENS), given.quick, given.models)
    found: list[Gap] = []
    for part in given.parts:
        for gap in PARTS[part](scope):
            print(*gap.cells(), sep=" | ", file=sys.stderr, flush=True)
            found.append(gap)
    found.sort(key=lambda gap: -gap.ratio)
    print_table(["What", "Size", "ms", "Gap", "Over"], [gap.cells() for gap in found[: given.worst]])


if __name__ == "__main__":
    main()
