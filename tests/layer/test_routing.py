import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_cluster.layer.routing import choose, top_by_elimination, top_by_sorting
from moe_cluster.spec import Routing
from tests import reference

choose = jax.jit(choose, static_argnums=2)
GROUPED = Routing(3, "sigmoid", selection_bias=True, groups=4, top_groups=2)


@settings(max_examples=12)
@given(
    rule=st.builds(
        Routing,
        top_k=st.integers(1, 4),
        score=st.sampled_from(["softmax", "sigmoid"]),
        select_first=st.booleans(),
        renormalize=st.booleans(),
        scale=st.sampled_from([1.0, 2.5]),
        selection_bias=st.booleans(),
        groups=st.sampled_from([3, 4]),
        top_groups=st.integers(2, 3),
        group_score=st.sampled_from(["top2_sum", "max"]),
    )
)
def test_every_rule_matches_the_reference(rule):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(20, 12)).astype(np.float32)
    bias = rng.normal(0, 0.3, 12).astype(np.float32) if rule.selection_bias else None

    ids, weights = choose(logits, bias, rule)

    expected = [reference.route(row.astype(np.float64), bias, rule) for row in logits]
    np.testing.assert_array_equal(ids, [ids for ids, _ in expected])
    np.testing.assert_allclose(weights, [weights for _, weights in expected], rtol=1e-5)


def test_ties_go_to_the_lower_id():
    logits = np.array([[0, 0, 0, 0], [-1, -0.0, 0, 0], [1, 2, 1, 1]], np.float32)
    assert choose(logits, None, Routing(2)).ids.tolist() == [[0, 1], [1, 2], [1, 0]]


def test_a_losing_group_stays_out_when_every_biased_score_is_negative():
    logits = np.array([[0, 0, 3, 2, 0, 0, 1, 4]], np.float32)
    assert choose(logits, np.full(8, -5, np.float32), GROUPED).ids.tolist() == [[7, 2, 3]]


def test_all_negative_logits_choose_real_experts():
    logits = -np.array([[9, 3, 7, 1, 8, 6, 5, 4]], np.float32) * 1e3
    assert choose(logits, None, Routing(2)).ids.tolist() == [[3, 1]]


@pytest.mark.parametrize("rule", [Routing(3), Routing(3, select_first=True), GROUPED])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_still_chooses_distinct_real_experts(rule, value):
    bias = np.zeros(8, np.float32) if rule.selection_bias else None
    (ids,) = choose(np.full((1, 8), value, np.float32), bias, rule).ids.tolist()
    assert len(set(ids)) == 3
    assert set(ids) <= set(range(8))


def test_the_tpus_top_k_is_the_one_that_other_devices_use():
    rng = np.random.default_rng(0)
    largest = np.finfo(np.float32).max
    merit = rng.choice(np.array([-largest, -1, -0.0, 0, 1, 2, largest], np.float32), (200, 12))  # ties everywhere
    merit[:, 3:6], scores = -np.inf, rng.normal(size=merit.shape).astype(np.float32)
    scores[:, 3] = np.nan
    expected, actual = (
        jax.jit(top, static_argnums=2)(merit, scores, 9) for top in (top_by_sorting, top_by_elimination)
    )
    np.testing.assert_array_equal(actual, expected)


def test_ties_between_groups_go_to_the_lower_one_and_a_groups_equal_best_count_twice():
    logits = np.array([[1, 1, 1, 1, 1, 1, 1, 1], [2, -9, 1, 1, 2, -9, 1, 1]], np.float32)
    assert choose(logits, np.zeros(8, np.float32), GROUPED).ids.tolist() == [[0, 1, 2], [2, 3, 6]]
