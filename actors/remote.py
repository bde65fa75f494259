"""Typed calls to a host's actor, with Ray's failures turned into our errors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray

from moe_cluster.actors.host import Host
from moe_cluster.errors import ClusterError, Error, one_line
from moe_cluster.runtime.memory import oom_kills
from moe_cluster.runtime.warmup.autotune import HostDied

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class RemoteHost:
    rank: int
    actor: Any
    node: str = ""  # Ray's id for its machine, once it has said
    earlier_oom_kills: int = field(default_factory=oom_kills)

    async def call(
        self, doing: str, method: Callable[Concatenate[Host, P], T], *arguments: P.args, **keywords: P.kwargs
    ) -> T:
        """Runs a method of `Host` there. `doing` names the work, for errors."""
        try:
            return await getattr(self.actor, method.__name__).remote(*arguments, **keywords)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, Error):
                raise error.cause from None
            cause = f"{type(error.cause).__name__}: {one_line(error.cause)}"
            raise ClusterError(f"host {self.rank} failed while {doing}: {cause}") from error
        except ray.exceptions.RayError as error:
            raise HostDied(f"host {self.rank} died while {doing}; {self._why_dead(error)}") from error

    def _why_dead(self, error: Exception) -> str:
        if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in str(error):
            return "its machine was out of memory, so Ray ended it"
        if self.node == ray.get_runtime_context().get_node_id() and oom_kills() > self.earlier_oom_kills:
            return "its machine was out of memory, and the system has ended a process"
        return "its last words, if any, are in the log"


def own_ip() -> str:
    """The address by which Ray knows this machine."""
    return str(ray.util.get_node_ip_address())
