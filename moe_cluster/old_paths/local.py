from moe_cluster.runtime.local import LocalExperts, load

__all__ = ["LocalExperts", "load"]
