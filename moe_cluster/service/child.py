"""A service for a Python program. As a child process, it shares no event loop, JAX or Ray with its caller."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Self

from moe_cluster.errors import ClusterError, Error, needs_extra
from moe_cluster.service.config import File, ServiceConfig, parse_settings
from moe_cluster.service.config_file import make_config
from moe_cluster.transport.credentials import Tls

_STOP_SECONDS = 30  # for the child's own clean-up, after its drain


class Service:
    """A running service. It stops at the end of a `with` block, at `stop()`, or when this process ends."""

    def __init__(self, config: ServiceConfig) -> None:
        with needs_extra("server"):
            from moe_cluster.service.certificate import NAME
            from moe_cluster.service.checks import check

        # The model is opened here, where the caller's own families and filesystems are registered.
        checked = check(replace(config, until_stdin_closes=True))
        self.config, self._owner = config, os.getpid()
        self.tls = Tls(checked.authority, server_name=NAME) if checked.authority else None  # for its clients
        # In a session of its own, it does not get the Ctrl-C that interrupts a notebook's cell.
        self._process = child = subprocess.Popen(
            [sys.executable, "-m", __package__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.pid = child.pid  # of the front-end
        atexit.register(self.stop)
        assert child.stdin and child.stdout
        try:
            pickle.dump(checked, child.stdin)
            child.stdin.flush()
            outcome: str | Error = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError):
            outcome = ClusterError("the service ended before it was ready; its last words are on standard error")
        except BaseException:
            self.stop()
            raise
        if isinstance(outcome, Error):
            self.stop()
            raise outcome
        self.address = outcome

    def stop(self) -> None:
        """Answers the requests that were accepted, and returns once all of the service's processes have ended."""
        import psutil

        child = self._process
        if os.getpid() != self._owner or child.returncode is not None:  # A forked copy leaves the service alone.
            return
        try:
            child.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired, BrokenPipeError):
                child.communicate(timeout=self.config.drain_timeout + _STOP_SECONDS)
        finally:
            # A front-end that was killed or is stuck cannot end Ray's processes. They are the rest of its session.
            left = []
            for process in psutil.process_iter():
                with suppress(OSError, psutil.Error):
                    if os.getsid(process.pid) == child.pid:
                        process.kill()
                        left.append(process)
            child.wait()
            psutil.wait_procs(left, timeout=2)
            atexit.unregister(self.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def serve(model: File | ServiceConfig | None = None, *, config: File | None = None, **settings: object) -> Service:
    """Starts a service, and returns once it is ready. The keywords are `moe-cluster serve`'s flags."""
    base = vars(model) if isinstance(model, ServiceConfig) else {"model": model}
    return Service(make_config(base | parse_settings(settings), config))
