import numpy as np

from moe_cluster.balancing.load import LoadCounter
from moe_cluster.balancing.tally import Tally, read_report
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.spec import MeshShape
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.steps import ShardResult


def test_load_is_reported_by_expert_and_by_device():
    placement = np.array([0, 1, 2, -1])
    counter = LoadCounter(ServiceLayout(MeshShape(data=2, attn_dp=2, model=2), (16,), 2, {7: placement}))
    counter.add(7, np.array([[1, 2, 3, 0], [10, 0, 0, 0], [0, 0, 100, 0], [0, 0, 0, 0]]), np.zeros(0, int), placement)
    assert counter.status() == [
        pb.LayerLoad(layer=7, expert_load=[11, 2, 103], device_load=[13, 13, 3, 3, 0, 0, 100, 100])
    ]


def test_a_hosts_tally_reads_as_its_steps_would_one_by_one():
    mesh, placements = MeshShape(data=2, attn_dp=2), [np.array([0, 1, 2, 3]), np.array([3, 2, 1, 0])]
    now, later = (LoadCounter(ServiceLayout(mesh, (16,), 2, {0: placements[0]})) for _ in range(2))
    tally = Tally(mesh)
    for step, pairs in enumerate(np.random.default_rng(0).integers(0, 4, (100, 4, 4), np.int32)):
        now.add(0, pairs, pairs[0], placements[step >= 70])
        tally.add(0, placements[step >= 70], {s: ShardResult(np.zeros(1), own, own) for s, own in enumerate(pairs)})
    for report in tally.take():
        later.add(*read_report(report))
    assert (later.status(), tally.take()) == (now.status(), [])
