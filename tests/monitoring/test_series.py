"""From status to series."""

import numpy as np

from moe_cluster.monitoring.series import samples
from tests.monitoring.statuses import host, status


def series(name, *statuses):
    """By the values of its labels, the model's left out."""
    return {tuple(s.labels.values())[1:]: s.value for s in samples(*statuses) if s.name == f"moe_{name}"}


def test_hosts_go_by_rank_in_every_family_and_a_missing_figure_is_no_series():
    hosts = [
        host(1, process_index=0, step_seconds=7, memory_used=5, memory_limit=0),
        host(0, process_index=1, step_seconds=9, memory_used=0, memory_limit=0),
    ]
    now = status(hosts=hosts)
    assert series("host_step_seconds_total", now) == {("0", "0"): 9, ("0", "1"): 7}
    assert series("host_memory_used_bytes", now) == {("0", "1"): 5}
    assert series("host_memory_limit_bytes", now) == {}
    assert series("step_seconds_count", now) == {}


def test_a_replica_that_is_not_ready_has_no_host_series():
    now = status(hosts=[host(0)], state="restarting")
    assert series("replica_ready", now) == {("0",): 0}
    assert not [sample for sample in samples(now) if "host" in sample.name]


def test_histograms_are_cumulative():
    now = status(total_seconds={"bounds": [0.001, 0.5], "counts": [2, 0, 3], "sum": 4.5})
    assert series("request_seconds_bucket", now) == {("0.001",): 2, ("0.5",): 2, ("+Inf",): 5}
    assert (series("request_seconds_count", now), series("request_seconds_sum", now)) == ({(): 5}, {(): 4.5})


def test_a_status_code_is_counted_from_zero_so_that_its_first_failures_show():
    counts = series("requests_total", status(outcomes=[{"code": "OK", "count": 4}, {"code": "ABORTED", "count": 1}]))
    assert (counts["OK",], counts["ABORTED",], counts["INTERNAL",]) == (4, 1, 0)


def test_load_ratios_are_recent():
    earlier, now = status([[900, 0, 0, 0]]), status([[900, 2, 0, 6]])
    assert series("busy_expert_id", now, earlier)["3", "1"] == 3
    assert series("busy_expert_load_ratio", now, earlier)["3", "1"] == 3
    assert series("device_load_ratio", now, earlier) == {("0",): 0.5, ("1",): 1.5}
    assert series("layer_imbalance_ratio", now, earlier) == {("3",): 1.5}


def test_an_idle_service_has_no_ratios_and_a_reset_gives_no_negative_one():
    earlier = status([[900, 0, 0, 0]])
    assert not [sample for sample in samples(earlier, earlier) if sample.name.endswith("ratio")]
    assert series("device_load_ratio", status([[1, 0, 0, 3]]), earlier) == {("0",): 0.5, ("1",): 1.5}


def test_the_series_of_a_large_model_are_few_and_stay_the_same_as_its_load_moves():
    def names(seed):
        loads = np.random.default_rng(seed).integers(1, 1000, (61, 256))
        now = status(loads, devices=256, hosts=[host(rank, pid=seed) for rank in range(64)])
        return [(sample.name, *sample.labels.items()) for sample in samples(now)]

    assert names(1) == names(2)
    assert len(set(names(1))) == len(names(1)) < 1300
