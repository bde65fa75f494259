"""The clients of a service: blocking, with futures, and asyncio. They are pure Python, and share one core.

`core` holds a call's deadline and its retries. `pool` picks an address that has the layer, and `upstream` the way in:
straight to the hosts, to the front-end's direct port, or over gRPC. The core runs in an event loop: the caller's own
for `AsyncClient`, and `background`'s for `Client`. A blocking call makes its first try on the calling thread.
"""

from moe_cluster.client.asynchronous import AsyncClient
from moe_cluster.client.blocking import Client

__all__ = ["AsyncClient", "Client"]
