from moe_cluster.client import AsyncClient

__all__ = ["AsyncClient"]
