"""Connects this process to Ray: an existing cluster, or an embedded one that it alone owns.

Ray reads its switches when it is imported, so this module must be entered before anything else imports it.
"""

import fcntl
import functools
import logging
import os
import secrets
import shutil
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from moe_cluster.errors import ClusterError, one_line, require_private_names

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
# The name misleads: on any system it keeps Ray to loopback, and stops its route look-up towards a public address.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_MARK = "locked-while-in-use"  # It tells our folders from others that are named alike.
_OBJECT_STORE_BYTES = 128 << 20  # rows never pass through it


@dataclass(frozen=True)
class Dashboard:
    url: str = ""
    token_file: str = ""  # for it and for the metrics
    metrics: str = ""  # an embedded cluster's; an existing one's nodes were each given a port when they started


@contextmanager
def existing_cluster(address: str) -> Iterator[Dashboard]:
    os.environ.update(NO_REPORTS)
    host, _, port = address.rpartition(":")
    if address != "auto":
        try:  # Ray itself would go on trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise ClusterError(f"no Ray head answers at {address} ({error}); give its HOST:PORT, or auto") from None
    import ray

    try:
        context = ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        remedy = "run this on one of its nodes, with its Ray version and authentication settings"
        raise ClusterError(f"cannot join the Ray cluster at {address}: {one_line(error)}; {remedy}") from None
    try:
        yield Dashboard(f"http://{context.dashboard_url}" if context.dashboard_url else "")
    finally:
        ray.shutdown()


@contextmanager
def embedded_cluster(hosts: int, dashboard: bool, metrics_port: int = 0) -> Iterator[Dashboard]:
    """On loopback and free ports, behind a fresh token, and with no contact with any outside address."""
    if "ray" in sys.modules:
        raise ClusterError("Ray was imported before the embedded cluster could switch its outside contacts off")
    try:  # Ray would start all the same, and export nothing
        metrics_port = _free_port(metrics_port)
    except OSError as error:
        raise ClusterError(f"cannot serve metrics on port {metrics_port}: {os.strerror(error.errno or 0)}") from None
    # A socket's path holds about a hundred characters, and Ray needs most of them.
    home, lock = claim_folder(Path("/tmp" if len(tempfile.gettempdir()) > 20 else tempfile.gettempdir()))
    (home / "token").write_text(secrets.token_hex(32))
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without this in HOME, Ray probes cloud metadata servers
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(NO_REPORTS | LOOPBACK_ONLY, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(home / "token"))
    os.environ.update(RAY_enable_worker_prestart="0", PYTHONUSERBASE=site.getuserbase())
    os.environ.update(DASHBOARD_METRIC_PORT=str(_free_port()), AUTOSCALER_METRIC_PORT=str(_free_port()))
    (home / "libtpu").mkdir()
    os.environ.setdefault("TPU_LOG_DIR", str(home / "libtpu"))  # Ray relays all that the shared default holds
    earlier = set(psutil.Process().children(recursive=True))
    import ray

    usual_home = str(Path.home())
    try:
        with _private_start(home):
            context = _init(
                num_cpus=hosts,
                num_gpus=0,
                resources={"TPU": 0},  # or on a TPU VM Ray asks the metadata server about it
                include_dashboard=dashboard,
                dashboard_port=_free_port(),
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                runtime_env={"env_vars": {"HOME": usual_home}},  # hosts need the user's caches and credentials
                _temp_dir=str(home),
                _metrics_export_port=metrics_port,
            )
        url = f"http://{context.dashboard_url}" if context.dashboard_url else ""
        yield Dashboard(url, str(home / "token"), f"http://127.0.0.1:{metrics_port}/metrics")
    finally:
        ours = set(psutil.Process().children(recursive=True)) - earlier
        ray.shutdown()
        for process in ours:  # Ray does not wait for its workers, nor notice a frozen one
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(ours, timeout=2)
        shutil.rmtree(home, ignore_errors=True)
        os.close(lock)


def claim_folder(parent: Path) -> tuple[Path, int]:
    """A new private folder, and a lock on it that ends with this process. This user's dead folders are removed."""
    for old in parent.glob("moe-*"):
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, lock := os.open(old, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            if os.fstat(lock).st_uid == os.getuid() and (old / _MARK).exists():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(old)
    home = Path(tempfile.mkdtemp(prefix="moe-", dir=parent))
    fcntl.flock(lock := os.open(home, os.O_RDONLY), fcntl.LOCK_EX)
    (home / _MARK).touch()
    return home, lock


@contextmanager
def _private_start(home: Path) -> Iterator[None]:
    """The processes that Ray starts meanwhile get `home` as their HOME, and a free port for their agent."""
    from ray._private import parameter

    # The agent's is the one fixed port that neither `ray.init` nor the environment can change.
    require_private_names(parameter, "RayParams", library="'ray==2.61.*'")
    usual_params, usual_home = parameter.RayParams, str(Path.home())
    parameter.RayParams = functools.partial(usual_params, dashboard_agent_listen_port=_free_port())
    os.environ["HOME"] = str(home)
    try:
        yield
    finally:
        parameter.RayParams, os.environ["HOME"] = usual_params, usual_home


def _init(**options: Any) -> Any:
    import ray

    try:
        return ray.init("local", **options)
    except Exception as error:
        raise ClusterError(f"the embedded Ray cluster did not start: {one_line(error)}") from None


def _free_port(wanted: int = 0) -> int:
    with socket.create_server(("127.0.0.1", wanted)) as probe:
        return int(probe.getsockname()[1])
