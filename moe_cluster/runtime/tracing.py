"""Takes a JAX profiler trace of a host's steps."""

import shutil
import tempfile
from pathlib import Path

import jax

from moe_cluster.runtime.host import Runtime


class Trace:
    """It starts when it is made."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._folder = runtime, tempfile.TemporaryDirectory(prefix="moe-trace-")
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Tracing Python would slow a step several times over.
        jax.profiler.start_trace(self._folder.name, profiler_options=options)
        runtime.tracing = True

    def finish(self) -> bytes:
        """Returns the profiler's folder as a zip file."""
        self._runtime.tracing = False
        with self._folder as folder, tempfile.TemporaryDirectory() as out:
            jax.profiler.stop_trace()
            return Path(shutil.make_archive(f"{out}/trace", "zip", folder)).read_bytes()
