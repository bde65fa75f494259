"""Under CI, a test may skip only for want of the hardware or the compilers below. Any other skip is a failure.

`.ci/run` turns this on by naming a file in `CI_OUTCOMES`. Each pytest run adds a line to it for each test, and
`python tests/skips.py FILE` prints the totals.
"""

import os
import re
import sys
from collections import Counter
from pathlib import Path

NO_TPU, NO_GPU, NO_LIBTPU = "needs a TPU", "needs a GPU", "libtpu is not installed"
NO_TRITON = "the interpreter needs triton and torch"  # These two are for the environments of a CI run to share out.
NO_JAX_TRITON = "lowering needs jax-triton and JAX's CUDA plugin"
ALLOWED = re.compile(
    rf"{NO_TPU}|{NO_GPU}|{NO_LIBTPU}|{NO_TRITON}|{NO_JAX_TRITON}|this CPU lacks (avx2|avx512\w*|amx\w*|neon\w*)"
)


class SkipGuard:
    """A pytest plugin. With xdist it runs in the main process, which sees every worker's reports."""

    def __init__(self, path):
        self._path, self._outcomes, self._refused = path, [], []

    def pytest_runtest_logreport(self, report):
        if report.skipped:
            reason = "xfail" if hasattr(report, "wasxfail") else report.longrepr[2].removeprefix("Skipped: ")
            if ALLOWED.fullmatch(reason):
                self._outcomes.append(f"skipped {reason}")
            else:
                self._outcomes.append("failed")
                self._refused.append(f"{report.nodeid}: {reason}")
        elif report.failed or report.when == "call":
            self._outcomes.append(report.outcome)

    pytest_collectreport = pytest_runtest_logreport  # a whole module can skip, too

    def pytest_sessionfinish(self, session):
        with open(self._path, "a") as file:
            file.write("".join(f"{outcome}\n" for outcome in self._outcomes))
        if self._refused:
            session.exitstatus = session.exitstatus or 1

    def pytest_terminal_summary(self, terminalreporter):
        for line in self._refused:
            terminalreporter.write_line(f"FAILED, since CI allows no such skip (see tests/skips.py): {line}", red=True)


def pytest_configure(config):
    # Taken out of the environment, so that xdist's workers and any pytest that a test starts do not count again.
    if path := os.environ.pop("CI_OUTCOMES", None):
        config.pluginmanager.register(SkipGuard(path))


def totals(path):
    counts = Counter(Path(path).read_text().splitlines())
    passed, failed = counts.pop("passed", 0), counts.pop("failed", 0)
    lines = [f"{count} {outcome.replace(' ', ': ', 1)}" for outcome, count in sorted(counts.items())]
    return [*lines, f"{passed} passed, {failed} failed, {counts.total()} skipped"]


if __name__ == "__main__":
    print("\n".join(totals(sys.argv[1])))
