"""Publishes a service's status through Ray's exporter, on the metrics port of the front-end's node.

Every series is a gauge to Ray, the totals too, which PromQL does not mind. Ray's counter cannot start at zero and
outlives its source, and its histogram takes one call for each observation, which would be on every request's path.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable

from ray.util.metrics import Gauge

from moe_cluster.monitoring.series import samples
from moe_cluster.wire.moe_pb2_dicts import StatusReplyDict

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 5  # Ray collects every 10, and forgets a gauge that is not set again
_WINDOW_SECONDS = 60  # of the load ratios
_SAMPLES_AT_ONCE = 16  # before the event loop serves requests again


async def export(status: Callable[[], Awaitable[StatusReplyDict]]) -> None:
    """Runs until it is cancelled. A fault in it is logged, and never stops the service."""
    gauges: dict[str, Gauge] = {}
    history: deque[StatusReplyDict] = deque(maxlen=round(_WINDOW_SECONDS / _PERIOD_SECONDS))
    failing = False
    while True:
        try:
            now = await status()
            for number, (name, help, labels, value) in enumerate(samples(now, history[0] if history else None)):
                if name not in gauges:
                    gauges[name] = Gauge(name, help, tuple(labels))
                gauges[name].set(value, labels)
                if number % _SAMPLES_AT_ONCE == 0:
                    await asyncio.sleep(0)
            history.append(now)
            failing = False
        except Exception:
            if not failing:
                log.exception("the metrics could not be updated")
            failing = True
        await asyncio.sleep(_PERIOD_SECONDS)
