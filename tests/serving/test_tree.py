"""What a follower tells its parent."""

import math

from moe_cluster.calls import Call
from moe_cluster.serving.host.backlog import NO_TURN, read_backlog
from moe_cluster.serving.host.queue import FairQueue
from moe_cluster.serving.host.tree import Follower
from moe_cluster.serving.jobs import Job
from moe_cluster.wire.direct import Envelope
from tests.serving.conftest import rows


class Parent(list):
    def send(self, type, id, parts):
        self.append({kind.layer: waiting for kind, waiting in read_backlog(parts[0]).items()})


def follower():
    made, parent = Follower(FairQueue(1, 1, merge=True), 2, (16, 128)), Parent()
    made.follow(parent)
    return made, parent


def add(follower, layer, in_flight):
    follower.queue.add(job := Job(0, Call(layer, "router", (rows(1),)), Envelope(layer), 0, math.inf, None))
    follower.advance(in_flight, 0)
    return job


def test_while_a_step_runs_only_news_that_could_change_the_next_is_told():
    busy, parent = follower()
    for _ in range(100):
        add(busy, 1, in_flight=1)
    assert [news[1].rows for news in parent] == [1, 2, 3, 5, 9, 17, 33, 64]
    busy.advance(0, 0)
    assert parent[-1][1].rows == 100


def test_a_sequencer_says_which_arrivals_could_change_the_next_step():
    made, _ = follower()
    jobs = [Job(0, Call(layer, "router", (rows(1),)), Envelope(layer), 0, math.inf, None) for layer in [1] * 100 + [3]]
    assert [count for count, job in enumerate(jobs, 1) if made.add(job)] == [1, 2, 3, 5, 9, 17, 33, 64, 101]


def test_a_layer_whose_turn_has_come_is_told_though_steps_never_stop():
    """Or it would starve for as long as another host keeps two steps in flight."""
    busy, parent = follower()
    first, _ = add(busy, 1, in_flight=2), add(busy, 3, in_flight=2)
    add(busy, 1, in_flight=2)
    add(busy, 1, in_flight=2)
    add(busy, 1, in_flight=2)
    assert parent[-1][3].turn == NO_TURN
    busy.queue.take(busy.queue.entries[first].kind, 1, number=7)
    busy.advance(2, 0)
    assert parent[-1][3].turn == 7
