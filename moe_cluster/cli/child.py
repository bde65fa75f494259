"""A service as a child process: it shares no interpreter lock with its caller, and cannot outlive it."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from moe_cluster.errors import ClusterError


@contextmanager
def child_service(model: str, flags: Sequence[str]) -> Iterator[str]:
    """Yields its address, once it is ready."""
    command = [sys.executable, "-m", "moe_cluster", "serve", model, *flags, "--port", "0", "--until-stdin-closes"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdin and server.stdout
        try:
            if not (line := server.stdout.readline()).startswith("ready on "):
                raise ClusterError("the service did not start, for the reason above")
            yield line.split()[-1]
        finally:
            server.stdin.close()
            server.wait()
