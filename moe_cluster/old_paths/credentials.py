from moe_cluster.transport.credentials import Tls

__all__ = ["Tls"]
