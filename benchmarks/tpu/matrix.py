"""Renews this JAX's record of the TPU kernels. It lowers every case, and compiles it too if libtpu is installed.

    python -m benchmarks.tpu.matrix [--only WORD ...]

Without libtpu, a case stays `compiled` only while its kernels are the same. `--only` takes the words of a case's name,
and its state in the record: `compiled`, `lowered` or `new`. The exit status is 0 only if every chosen case passed.
"""

import argparse
import importlib.util
import sys
from collections import Counter
from collections.abc import Sequence

import jax

from benchmarks.tpu import record
from benchmarks.tpu.cases import Case, every_case
from benchmarks.tpu.record import Entry

_NEW = Entry("", "new")


def has_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def renew(case: Case, entries: dict[str, Entry]) -> None:
    """Updates the case's entry. One that the compiler refuses is left as `lowered`, and the error is raised."""
    name, fingerprints = str(case), record.fingerprints(case.lower())
    if has_compiler() or fingerprints != entries.get(name, _NEW).fingerprints:
        entries[name] = Entry(fingerprints, "lowered")
    if has_compiler():
        case.compile()
        entries[name] = Entry(fingerprints, "compiled")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="the cases with all these words")
    words, cases = set(parser.parse_args(arguments).only), {str(case): case for case in every_case()}
    entries = {name: entry for name, entry in record.read(record.PATH).items() if name in cases}
    chosen = [case for name, case in cases.items() if words <= {*case.words, entries.get(name, _NEW).state}]
    if not chosen:
        parser.error(f"no case has all of {sorted(words)}; {record.PATH} has their names")
    failures = 0
    for case in chosen:
        before = entries.get(str(case), _NEW)
        try:
            renew(case, entries)
        except Exception as error:  # the compiler's failures have no common class, and the other cases should still run
            failures += 1
            print(f"{case}: FAILED with {type(error).__name__}: {error}"[:2000], flush=True)
        if (after := entries.get(str(case), _NEW)) != before:
            print(f"{case}: was {before.state}, and is now {after.state} as {after.fingerprints}", flush=True)
        record.write(record.PATH, entries)
    states = Counter(entry.state for entry in entries.values())
    print(f"JAX {jax.__version__}: {states['compiled']} compiled, {states['lowered']} only lowered, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
