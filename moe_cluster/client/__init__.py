"""The clients of a service: blocking, with futures, and asyncio. They are pure Python."""

from moe_cluster.client.asynchronous import AsyncClient
from moe_cluster.client.blocking import Client

__all__ = ["AsyncClient", "Client"]
