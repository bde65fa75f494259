"""Hosts fill their own token shards, so a step may have any pattern of full, part-filled and empty ones."""

import numpy as np
import pytest

from moe_cluster.layer import Choices
from moe_cluster.wire.steps import Step
from tests import reference
from tests.balancing.hosts import MemoryModel, start_runtime
from tests.balancing.test_moving import EXHAUSTIVE, no_compiles
from tests.layers import PALLAS_PATHS, PATHS, random_tokens

QUICK = [("attn_dp=4", "gmm_ep-all_to_all"), ("data=2,attn_dp=2,expert=2", "gmm_ep-gather")]
MESHES = "attn_dp=4", "data=2,attn_dp=2", "attn_dp=2,expert=2", "attn_dp=2,model=2", "data=2,attn_dp=2,expert=2"


def cases():
    for mesh in MESHES:
        # JAX 0.10's interpreter needs a thread more than its devices, and the tests have eight.
        for name, path in (PATHS if mesh == MESHES[-1] else PATHS | PALLAS_PATHS).items():
            if not (name == "fused_ep" and "model" in mesh):
                slow = [pytest.mark.slow] if (mesh, name) == ("attn_dp=4", "fused_ep") else EXHAUSTIVE
                yield pytest.param(mesh, path, id=f"{mesh}-{name}", marks=[] if (mesh, name) in QUICK else slow)


@pytest.mark.parametrize(("mesh", "path"), list(cases()))
def test_any_pattern_of_counts_is_right_with_no_new_compile(mesh, path: Choices):
    model = MemoryModel.of(4)
    runtime, spec = start_runtime(model, mesh, path), model.first_spec
    shards = runtime.sharding.role.shards
    size, step = 16 // shards, Step(0, "router", 16)
    x = random_tokens(16, spec).reshape(shards, size, -1)
    wanted = reference.layer(x.reshape(16, -1), model.layers[0], spec).reshape(x.shape)
    runtime.run(step, {})
    with no_compiles():
        for counts in ([0, size, 1, 0], [1, 0, size, size - 1], [0] * (shards - 1) + [1]):
            results = runtime.run(step, {shard: [[x[shard, : counts[shard]]]] for shard in range(shards)})
            assert list(results) == [shard for shard in range(shards) if counts[shard]]
            for shard, (y, pairs, *_) in results.items():
                assert (len(y), pairs.sum()) == (counts[shard], counts[shard] * spec.routing.top_k)
                assert reference.row_error(np.asarray(y), wanted[shard, : len(y)]) < 1e-4
