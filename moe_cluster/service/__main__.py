"""The child process of `serve`. It reads its settings from standard input, and writes back its address or its error."""

import os
import pickle
import sys
from contextlib import suppress

from moe_cluster.errors import Error, naming_exhaustion, needs_extra
from moe_cluster.monitoring.logs import start_logging


def main() -> None:
    parent = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Whatever else prints must not reach the parent's pipe.
    start_logging()
    try:
        with needs_extra("server"), naming_exhaustion(), suppress(KeyboardInterrupt):
            from moe_cluster.service.launch import run

            run(pickle.load(sys.stdin.buffer), lambda address: pickle.dump(address, parent))
    except Error as error:
        pickle.dump(error, parent)


if __name__ == "__main__":
    main()
