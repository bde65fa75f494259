"""What the front-end says when a host's actor has died."""

import asyncio
from types import SimpleNamespace

import pytest
import ray

from moe_cluster.actors import remote
from moe_cluster.actors.host import Host
from moe_cluster.runtime.warmup.autotune import HostDied

ENDED_BY_RAY = ray.exceptions.OutOfMemoryError("Task was killed due to the node running low on memory.")
VANISHED = ray.exceptions.ActorDiedError()


@pytest.mark.parametrize(
    ("error", "node", "new_kills", "words"),
    [
        (ENDED_BY_RAY, "theirs", 0, "out of memory, so Ray ended it"),
        (VANISHED, "ours", 1, "out of memory, and the system has ended a process"),
        (VANISHED, "ours", 0, "its last words"),
        (VANISHED, "theirs", 1, "its last words"),  # Our machine's count says nothing of another's.
    ],
)
def test_memory_is_blamed_only_when_it_ran_out_on_the_hosts_machine(error, node, new_kills, words, monkeypatch):
    async def die():
        raise error

    monkeypatch.setattr(remote, "oom_kills", lambda: 7 + new_kills)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "ours"))
    actor = SimpleNamespace(introduce=SimpleNamespace(remote=die))
    host = remote.RemoteHost(1, actor, node, earlier_oom_kills=7)
    with pytest.raises(HostDied, match=f"host 1 died while starting; .*{words}"):
        asyncio.run(host.call("starting", Host.introduce))
