"""Sets up the log of a process that is ours: a command, a front-end or a host."""

import logging
import os
import sys
from typing import Literal

LogLevel = Literal["debug", "info", "warning", "error"]


def start_logging(level: LogLevel = "info") -> None:
    """Call it before Ray and the hub's client are imported, since they read their switches then."""
    handler, ours = logging.StreamHandler(), logging.getLogger("moe_cluster")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(level.upper())
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its C++ core repeats, less clearly, what we report.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        for variable, value in {"RAY_COLOR_PREFIX": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "NO_COLOR": "1"}.items():
            os.environ.setdefault(variable, value)
