"""Makes this process a member of a JAX group, without a look-up of any kind."""

import functools
import logging
import os
import platform
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from moe_cluster.actors.accelerators import prepare_environment, unusable
from moe_cluster.actors.gang_spec import Group, shares_cache
from moe_cluster.errors import one_line, require_private_names

log = logging.getLogger(__name__)

_JAX = "'jax>=0.10.2,<=0.12.2'"


def join(group: Group, process_id: int, ip: str) -> None:
    prepare_environment(group.platform)
    jax.config.update("jax_platforms", group.platform)  # that one or an error, never a fall-back
    jax.config.update("jax_num_cpu_devices", group.cpu_devices)
    jax.config.update("jax_compilation_cache_dir", f"{group.cache_dir}/programs")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    if process_id == 0:  # It alone writes to the cache.
        _replace_damaged_entries()
    if group.size > 1:
        jax.distributed.initialize(
            group.coordinator,
            group.size,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=group.coordinator,
            initialization_timeout=int(group.timeout),
        )
        if group.platform == "cpu":
            _bind_collectives(ip)
            _share_cache()
    try:
        jax.devices()
    except (RuntimeError, AssertionError) as error:
        raise unusable(group.platform, ip, error) from None


class CompileCounter:
    """A program that comes from the cache counts as both a compile and a hit."""

    def __init__(self) -> None:
        self._events: Counter[str] = Counter()
        jax.monitoring.register_event_listener(self._count)
        jax.monitoring.register_event_duration_secs_listener(self._count)

    @property
    def compiles(self) -> int:
        return self._events["/jax/core/compile/backend_compile_duration"]

    @property
    def cache_hits(self) -> int:
        return self._events["/jax/compilation_cache/cache_hits"]

    def _count(self, event: str, *_: object, **__: object) -> None:
        self._events[event] += 1


def _replace_damaged_entries() -> None:
    """JAX compiles again when it cannot read an entry of its cache, but it never writes over one that exists."""
    from jax._src import compilation_cache as cache

    require_private_names(cache, "get_executable_and_time", "_get_cache", library=_JAX)
    fetch = cache.get_executable_and_time

    def fetch_or_remove(key: str, options: Any, backend: Any, *more: Any, **keywords: Any) -> Any:
        try:
            return fetch(key, options, backend, *more, **keywords)
        except Exception as error:  # Decompressing and loading each raise kinds of their own.
            log.warning("the compile cache's entry %s is damaged, and is replaced: %s", key, one_line(error))
            store: Any = cache._get_cache(backend)
            (store.path / f"{key}-cache").unlink(missing_ok=True)
            return None, None

    cache.get_executable_and_time = fetch_or_remove  # type: ignore[assignment]


def _bind_collectives(ip: str) -> None:
    """Gloo would listen on whatever the machine's name resolves to, and JAX has no public setting for that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    require_private_names(xla_bridge, "make_cpu_client", "register_backend_factory", library=_JAX)
    require_private_names(_jax, "make_gloo_tcp_collectives", library=_JAX)
    client = distributed.global_state.client
    assert client is not None
    with ThreadPoolExecutor(1, initializer=_never_preempt) as maker:  # Gloo's own thread inherits that.
        collectives = maker.submit(_jax.make_gloo_tcp_collectives, client, hostname=ip).result()
    factory = functools.partial(xla_bridge.make_cpu_client, collectives)
    xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


def _never_preempt() -> None:
    """Gloo's thread spins while another holds its lock. If it has taken that one's core, a whole tick is lost."""
    if sys.platform == "linux":
        with suppress(OSError):  # Some sandboxes have no such policy.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _share_cache() -> None:
    """On the CPU, JAX's cache key holds the process's own index, so no host could use what process 0 wrote."""
    from jax._src import cache_key

    if not shares_cache("cpu"):
        jax.config.update("jax_enable_compilation_cache", False)
        return

    # What that part of the key is for: code built for one CPU's instructions must not run on another.
    cpuinfo = Path("/proc/cpuinfo")
    features = re.findall(r"^(?:flags|Features).*", cpuinfo.read_text(), re.MULTILINE)[:1] if cpuinfo.exists() else []

    def hash_devices(digest: Any, devices: Any) -> None:
        digest.update(repr((platform.machine(), features, [device.id for device in devices.flat])).encode())

    require_private_names(cache_key, "_hash_accelerator_config", library=_JAX)
    cache_key._hash_accelerator_config = hash_devices  # type: ignore[assignment]
