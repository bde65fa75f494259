"""A whole service: its settings, and the one place where it is put together.

`moe-cluster serve` calls `launch.run` in its own process. `serve` calls it in a child process, for a Python program.
"""

from moe_cluster.service.child import Service, serve
from moe_cluster.service.config import ServiceConfig

__all__ = ["Service", "ServiceConfig", "serve"]
