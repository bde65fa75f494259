"""The planner's pure functions, and the file of placements."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.balance_eplb import eplb
from moe_cluster.balancing.placement_file import Placements
from moe_cluster.balancing.planner import Demand, Prices, count_moves, holdings, plan_placement
from moe_cluster.calls import Description, LayerInfo
from moe_cluster.errors import ConfigError
from moe_cluster.planning.shares import device_load, imbalance
from moe_cluster.planning.slots import EMPTY, check_placement, default_placement
from tests.layers import layer_spec

NO_ROUTES = np.zeros((0, 2), int)


def start(experts, devices, spare_slots):
    return default_placement(experts, devices, spare_slots).reshape(devices, -1)


def skewed(seed):
    rng = np.random.default_rng(seed)
    ids = (rng.normal(size=32) + rng.gumbel(size=(1024, 32))).argsort()[:, -8:]
    return Demand(np.bincount(ids.reshape(-1), minlength=32), ids)


@settings(max_examples=150)
@given(st.integers(1, 12), st.integers(1, 8), st.integers(0, 3), st.data())
def test_any_run_of_loads_gives_valid_placements_in_which_stayers_keep_their_slots(experts, devices, spare, data):
    table = start(experts, devices, spare)
    for _ in range(3):
        counts = data.draw(st.lists(st.sampled_from([0, 1, 7, 100, 10**9]), min_size=experts, max_size=experts))
        before, untouched = table, table.copy()
        table = plan_placement(before, Demand(np.array(counts), NO_ROUTES))
        check_placement(table.reshape(-1), experts, devices, before.size)
        assert np.array_equal(before, untouched)
        assert ((table != before) & (table != EMPTY)).sum() == count_moves(before, table)
        assert device_load(table, np.array(counts)).sum() == pytest.approx(sum(counts))


@pytest.mark.parametrize(("devices", "spare_slots"), [(8, 0), (8, 1), (16, 1)])
def test_it_balances_as_well_as_eplb_with_half_the_moves(devices, spare_slots):
    ours = theirs = start(32, devices, spare_slots)
    rows = []
    for demand in map(skewed, range(9)):
        planned = plan_placement(ours, demand), eplb(demand.counts, *theirs.shape)
        busiest = [imbalance(device_load(table, demand.counts)) for table in planned]
        rows.append([*busiest, count_moves(ours, planned[0]), count_moves(theirs, planned[1])])
        ours, theirs = planned
    our_busiest, their_busiest, our_moves, their_moves = np.mean(rows[1:], axis=0)
    assert our_busiest <= their_busiest + (0 if spare_slots else 0.02)
    assert our_moves <= their_moves * 0.55  # these loads have nothing in common, which is the worst case


def test_even_load_moves_nothing():
    assert np.array_equal(plan_placement(start(8, 4, 0), Demand(np.full(8, 9), NO_ROUTES)), start(8, 4, 0))


def test_experts_that_fire_together_share_a_device_unless_both_are_hot():
    def devices_per_token(routes, prices=Prices()):
        table = plan_placement(start(4, 2, 0), Demand(np.bincount(routes.reshape(-1)), routes), prices)
        return (holdings(routes, 4) @ holdings(table, 4).T).sum(axis=1).mean()

    level, lopsided = np.array([[0, 2], [1, 3]]), np.array([[0, 2]] * 3 + [[1, 3]])
    assert [devices_per_token(level), devices_per_token(level, Prices(together=0))] == [1, 2]
    assert devices_per_token(lopsided) == 2


LAYERS = tuple(LayerInfo.of(layer, layer_spec(num_experts=4), f"router{layer}") for layer in (1, 3))
TABLE = np.array([[2, 3, 0], [0, 1, EMPTY]])
SAVED = Placements.of(Description("tiny", "mixtral", LAYERS, (16,)), "attn_dp=2", {1: TABLE, 3: TABLE[::-1]})


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    path = tmp_path / "placements.json"
    SAVED.write(path)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ConfigError, match="No space left"):
        replace(SAVED, mesh="other").write(path)
    assert list(tmp_path.iterdir()) == [path]
    fitted = Placements.read(path).fitted(LAYERS[1:], "attn_dp=2", {info.layer: (2, 3) for info in LAYERS})
    assert {layer: placement.tolist() for layer, placement in fitted.items()} == {3: [0, 1, EMPTY, 2, 3, 0]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 2}, "has version 2"),
        ({"mesh": "expert=2"}, "for the mesh expert=2, and this one is attn_dp=2"),
        ({"layers": 7}, "not a file of placements"),
        ({"layer": float("inf")}, "not a file of placements"),
        ({"layer": 2}, "none is served"),
        ({"router": "128x4:other"}, "another model, tiny: layer 1 differs"),
        ({"devices": [[0, 1], [2, 3]]}, "2 slots on each of 2 devices, and this service has 3"),
        ({"devices": [[0, 1, 2], [2, 3]]}, "not a file of placements"),
        ({"devices": [[0, 1, 2], [2, 3, "x"]]}, "not a file of placements"),
        ({"devices": [[0, 1, 2], [0, 1, 2]]}, "layer 1 is wrong: .* each of the 4 experts"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_reason(tmp_path, changes, cause):
    SAVED.write(path := tmp_path / "placements.json")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"layers": [stored["layers"][0] | changes]} | changes))
    with pytest.raises(ConfigError, match=cause):
        Placements.read(path).fitted(LAYERS, "attn_dp=2", {info.layer: (2, 3) for info in LAYERS})
