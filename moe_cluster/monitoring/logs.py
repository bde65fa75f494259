"""Sets up the log of a process that is ours: a command, a front-end or a host."""

import logging
import os


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(message)s"))
    logging.getLogger("moe_cluster").addHandler(handler)
    logging.getLogger("moe_cluster").setLevel(logging.INFO)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its C++ core repeats, less clearly, what we report.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
