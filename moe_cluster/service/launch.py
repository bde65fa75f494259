"""Runs a service in this process, which it takes over: its signals, its environment and its Ray connection."""

import asyncio
import functools
import logging
import os
import secrets
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace

import uvloop

from moe_cluster.actors.cluster import Dashboard, embedded_cluster, existing_cluster
from moe_cluster.balancing.rebalancer import RebalancePolicy
from moe_cluster.calls import Limits
from moe_cluster.monitoring.logs import start_logging
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.service.certificate import OTHER_NAMES
from moe_cluster.service.checks import Checked
from moe_cluster.service.versions import ServiceVersions
from moe_cluster.serving.frontend.server import Ports, Server
from moe_cluster.serving.frontend.updating import named
from moe_cluster.serving.host.spec import IngressOptions
from moe_cluster.serving.process import tune_process
from moe_cluster.transport.capacity import raise_file_limit
from moe_cluster.transport.credentials import ADMIN_TOKEN_VARIABLE, TOKEN_VARIABLE

log = logging.getLogger(__name__)


def run(checked: Checked, on_ready: Callable[[str], None]) -> None:
    """Returns once a signal has stopped the service. `on_ready` is given its address."""
    config = checked.config
    start_logging(config.log_level)
    raise_file_limit()
    for number in (signal.SIGINT, signal.SIGTERM):  # A shell starts its background jobs with SIGINT ignored.
        signal.signal(number, signal.default_int_handler)
    if config.until_stdin_closes:
        threading.Thread(target=_stop_with_stdin, daemon=True).start()
    for variable in (TOKEN_VARIABLE, ADMIN_TOKEN_VARIABLE):  # The processes that we start have no use for them.
        os.environ.pop(variable, None)
    if config.host_platform == "cpu":
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    if config.ray_address:
        cluster = existing_cluster(config.ray_address)
    else:
        if checked.gang.model.is_remote:
            log.info("fetching the weights of %s", config.model)
        checked.gang.model.download()
        cluster = embedded_cluster((config.hosts or 1) * config.replicas, config.dashboard, config.metrics_port)
    # Ray relays the hosts' output to standard output, which is for the ready line alone.
    with redirect_stdout(sys.stderr), suppress(KeyboardInterrupt, asyncio.CancelledError), cluster as dashboard:
        try:
            uvloop.run(_serve(checked, dashboard, on_ready))
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):  # The clean-up is short, and must finish.
                signal.signal(number, signal.SIG_IGN)


async def _serve(checked: Checked, dashboard: Dashboard, on_ready: Callable[[str], None]) -> None:
    from moe_cluster.actors import metrics  # These import Ray, which the cluster has set up by now.
    from moe_cluster.actors.group import FrontEndGroup
    from moe_cluster.actors.remote import own_ip
    from moe_cluster.actors.supervisor import Supervisor

    config, name = checked.config, f"moe-{secrets.token_hex(3)}"
    for label, url in (("Ray dashboard", dashboard.url), ("metrics", dashboard.metrics)):
        if url:
            log.info("%s: %s%s", label, url, dashboard.token_file and f" (its token is in {dashboard.token_file})")
    # A request can triple in size on its way to the compute dtype, and must still fit an empty queue.
    message_bytes = min(Limits.max_message_bytes, config.max_queued_bytes // 4)
    limits = Limits(message_bytes, max_queued_bytes=config.max_queued_bytes)
    policy = RebalancePolicy(config.rebalance_above, config.rebalance_interval, config.rebalance_window)
    here = own_ip() if config.ray_address and config.listen in ("0.0.0.0", "::") else ""
    ports = Ports(config.listen, config.port, config.health_port, config.direct_port, here)
    server = Server(ports, limits, checked.access)
    if checked.authority:
        flags = f"--tls-ca {checked.authority}, or tls=moe_cluster.Tls({str(checked.authority)!r})"
        log.info("TLS is on, so clients need a copy of this file: %s. %s", flags, OTHER_NAMES)
    is_waived = config.plaintext_rows or (config.insecure and checked.access.tls is None)
    ingress = IngressOptions(
        server.key,
        tls=checked.access.encrypts_rows,
        tls_between_machines=not is_waived,
        listen=config.listen,
        port=config.ingress_port,
        batching=config.batching,
        convoys=config.convoys,
    )
    versions = ServiceVersions(config, FrontEndGroup(config.group) if config.group else None)
    gang = replace(checked.gang, model=await asyncio.to_thread(versions.first, checked.gang.model))
    replicas = [Supervisor(gang, f"{name}-slice{number}", ingress, limits) for number in range(config.replicas)]
    await server.start(gang.model.name, replicas, dashboard.url)
    if server.health_address:
        log.info("health on %s", server.health_address)

    async def keep(replica: Supervisor, started: asyncio.Future[ServiceLayout]) -> None:
        replica.placements = dict(checked.placements)
        started.set_result(await replica.start())
        await replica.keep_running(server.refresh)

    try:
        async with asyncio.TaskGroup() as tasks:
            _stop_on_signals(server, config.drain_timeout, tasks)
            tasks.create_task(metrics.export(server.status))
            await asyncio.to_thread(gang.model.describe, ())  # It reads the samples.
            starts = [asyncio.Future[ServiceLayout]() for _ in replicas]
            for replica, started in zip(replicas, starts, strict=True):
                tasks.create_task(keep(replica, started))
            layout, *_ = await asyncio.gather(*starts)
            while newer := await asyncio.to_thread(versions.newer, replicas[0].model):
                await asyncio.gather(*(replica.reload(newer) for replica in replicas))
            version = versions.settle([replica.model for replica in replicas])
            updater = await server.open(version, layout, None if config.deterministic else policy, versions)
            tasks.create_task(server.keep_balanced())
            tasks.create_task(versions.follow(updater))
            log.info("%d layers on %s, of %s", len(version.specs), layout.mesh, named(version))
            tune_process()
            on_ready(server.address)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    finally:
        await server.stop()
        for replica in replicas:
            replica.stop()


def _stop_on_signals(server: Server, drain_seconds: float, tasks: asyncio.TaskGroup) -> None:
    """SIGTERM drains first. Ctrl-C does not wait, even for a drain that has begun."""
    serving, loop = asyncio.current_task(), asyncio.get_running_loop()

    def stop() -> None:
        if serving and not serving.cancelling():
            serving.cancel()

    async def drain() -> None:
        log.info("finishing the accepted requests, and then stopping")
        await server.drain(drain_seconds)
        stop()

    @functools.cache  # Two signals may both be waiting before either is handled.
    def drain_once() -> None:
        if serving and not serving.cancelling():
            tasks.create_task(drain())

    loop.add_signal_handler(signal.SIGINT, stop)
    loop.add_signal_handler(signal.SIGTERM, drain_once)


def _stop_with_stdin() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
