"""Our sharded layer as a `torch.nn.Module` inside a torchax program. Import this before torchax itself."""

from moe_cluster.integrations.torchax.layer import ShardedMoE, place
from moe_cluster.integrations.torchax.models import shard_model
from moe_cluster.layer import StackedExperts

__all__ = ["ShardedMoE", "StackedExperts", "place", "shard_model"]
