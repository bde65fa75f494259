"""The queue and the scheduler, on a simulated clock."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.service.simulation import COSTS, Engines, Simulation, rates
from moe_cluster.serving.host.backlog import NO_TURN, Kind, Waiting, merged, read_backlog, subtract_step, write_backlog
from moe_cluster.serving.host.scheduler import PATIENCE, Scheduler
from moe_cluster.wire.direct import WHOLE

ON_A_CPU, ON_A_SLICE = COSTS.values()
FULL = 64


def stream(simulation, client, rng, layers, sizes, in_flight):
    """A client that always has that many requests waiting. Now and then it gives one up, as at a deadline."""

    def send():
        job = simulation.send(client, rng.choice(layers), rng.choice(sizes), send)
        if rng.random() < 0.1:
            simulation.at(simulation.now + rng.uniform(0, 0.01), lambda: give_up(job))

    def give_up(job):
        if job in simulation.queue.entries:
            simulation.queue.withdraw(job)
            send()

    for _ in range(in_flight):
        send()


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    engines=st.integers(0, 12),
    streams=st.lists(st.tuples(st.sets(st.integers(0, 7), min_size=1), st.integers(1, 6)), max_size=5),
    sizes=st.lists(st.sampled_from([1, 2, 30, FULL, 500]), min_size=1),
    convoys=st.booleans(),
)
def test_no_request_waits_longer_than_the_bound(seed, engines, streams, sizes, convoys):
    simulation, rng, waits = Simulation(range(8), ON_A_SLICE, convoys, FULL), random.Random(seed), []
    Engines(simulation, engines, rng.choice([1e-4, 1e-3]), layers=8, seed=seed)
    for client, (layers, in_flight) in enumerate(streams, start=100):
        stream(simulation, client, rng, sorted(layers), sizes, in_flight)

    def ask():
        waits.append(simulation.steps)
        simulation.send(999, rng.randrange(8), 1, answered)

    def answered():
        assert simulation.steps - waits[-1] <= PATIENCE + engines + len(streams) + 1
        simulation.at(simulation.now + rng.uniform(0, 0.005), ask)

    ask()
    simulation.run(0.25)
    assert len(waits) > 5


def test_clients_that_stream_the_first_layers_do_not_keep_another_layer_waiting():
    simulation, rng, answered = Simulation(range(8), ON_A_SLICE, True, FULL), random.Random(0), []
    for client in (1, 2):
        stream(simulation, client, rng, range(4), [FULL], 16)
    simulation.run(0.05)
    before = simulation.steps
    simulation.send(3, 4, 1, lambda: answered.append(simulation.steps))
    simulation.run(0.1)
    assert answered[0] - before <= 3


@pytest.mark.parametrize("attention", [1e-5, 3e-4, 3e-3])
def test_a_lone_engine_never_waits(attention):
    simulation = Simulation(range(24), ON_A_CPU, convoys=True)
    Engines(simulation, 1, attention)
    simulation.run(0.5)
    assert simulation.steps > 100
    assert simulation.held_seconds == 0


def test_an_engine_that_stalls_holds_the_others_up_once_and_briefly():
    simulation = Simulation(range(24), ON_A_CPU, convoys=True)
    engines = Engines(simulation, 2, 3e-4)
    simulation.run(0.5)
    engines.stalled.add(0)
    held, calls = simulation.held_seconds, engines.calls[1]
    simulation.run(1)
    assert engines.calls[1] > calls + 400
    assert simulation.held_seconds - held < ON_A_CPU(2)


def test_engines_from_random_places_come_to_share_their_steps():
    (rate, shared), (in_order, _) = (rates(ON_A_CPU, 16, 1e-3, convoys, 1) for convoys in (True, False))
    assert shared >= 7
    assert rate >= 1.3 * in_order


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("attention", [3e-4, 3e-3])
@pytest.mark.parametrize("engines", [2, 4, 32])
def test_convoys_cost_nothing_at_any_load(cost, attention, engines):
    with_them, without = (rates(COSTS[cost], engines, attention, convoys, 0.7)[0] for convoys in (True, False))
    assert with_them >= 0.95 * without


def test_a_busy_slice_waits_briefly_for_a_larger_convoy_that_has_begun_to_arrive():
    scheduler, now = Scheduler(range(4), FULL), 0
    for number in range(1, 18, 2):  # Convoys of six and two take turns, and the first is away for one step.
        for layer, engines in ((number // 2 % 4, 6), ((number // 2 + 2) % 4, 2)):
            backlog = {Kind(layer, "router"): Waiting(engines, engines * WHOLE, number, 0)}
            scheduler.started(scheduler.choose(backlog, number, now), backlog, now)
            scheduler.finished(now := now + 1)
    large, small = Kind(1, "router"), Kind(3, "router")
    backlog = {large: Waiting(1, WHOLE, 18, 0), small: Waiting(2, 2 * WHOLE, 18, 0)}
    assert now < scheduler.choose(backlog, 19, now) < now + 0.5
    assert scheduler.choose(backlog | {large: Waiting(6, 6 * WHOLE, 18, 0)}, 19, now + 0.1) == large


def test_a_request_that_was_cut_across_hosts_is_awaited_for_one_step_at_most():
    scheduler, kind = Scheduler([0], FULL, convoys=False), Kind(0, "router")
    scheduler.started(kind, {kind: Waiting(1, WHOLE, 0, 0)}, 0)
    scheduler.finished(1)
    half = {kind: Waiting(1, WHOLE // 2, 1, 0)}
    assert [scheduler.choose(half, 2, now) for now in (5, 5.5, 6)] == [6, 6, kind]
    assert scheduler.choose(merged([half, half]), 2, 5.5) == kind


def test_hosts_counts_merge_and_a_step_leaves_what_did_not_fit():
    a, b = Kind(3, "topk"), Kind(-1, "logits", alone=True)
    whole = merged([{a: Waiting(5, 1, NO_TURN, 0), b: Waiting(9, 1, 4, 0)}, {a: Waiting(70, 2, 7, 1)}])
    assert read_backlog(write_backlog(whole)) == whole == {a: Waiting(70, 3, 7, 1), b: Waiting(9, 1, 4, 0)}
    subtract_step(whole, a, 64, 8)
    subtract_step(whole, b, 64, 9)
    assert whole == {a: Waiting(6, WHOLE, 8, 1)}
