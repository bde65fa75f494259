"""A program written against the released clients: `visitor.py ADDRESS FILE` saves its answers in FILE."""

import asyncio
import os
import sys

import numpy as np

import moe_cluster

_random = np.random.RandomState(1)
X = _random.normal(size=(40, 64)).astype(np.float32)  # more than one step
ROUTES = {
    "router": {},
    "logits": {"router_logits": _random.normal(size=(40, 8)).astype(np.float32)},
    "topk": {"topk_ids": np.tile([0, 1], (40, 1)), "topk_weights": np.full((40, 2), 0.5, np.float32)},
}


async def visit_async(address, token):
    async with moe_cluster.AsyncClient(address, token=token, timeout=60) as client:
        assert (await client.describe()).layer(1).hidden == 64
        assert (await client.status())["replicas"][0]["state"] == "ready"
        return {f"async {name}": await client.forward(1, X, **routes) for name, routes in ROUTES.items()}


def error_of(call):
    try:
        call()
    except moe_cluster.Error as error:
        return type(error)


def visit(address):
    token = os.environ["MOE_CLUSTER_TOKEN"]
    with moe_cluster.Client(address, token=token, timeout=60) as client:
        info = client.describe().layer(1)
        assert (info.hidden, info.num_experts, info.routing.top_k) == (64, 8, 2)
        answers = {f"forward {name}": client.forward(1, X, **routes) for name, routes in ROUTES.items()}
        futures = {f"submit {name}": client.submit(1, X, **routes) for name, routes in ROUTES.items()}
        answers |= {name: future.result() for name, future in futures.items()}
        assert client.forward(1, X[:0]).shape == (0, 64)
        assert error_of(lambda: client.forward(7, X)) is moe_cluster.InvalidArgumentError
        assert error_of(client.rebalance) is moe_cluster.PermissionDeniedError
    for transport in ("direct", "grpc"):  # by name, since `auto` would hide a broken direct transport
        with moe_cluster.Client(address, token=token, timeout=60, transport=transport, pin=True) as client:
            receipts = []
            answers[f"{transport} router"] = client.forward(1, X, on_reply=receipts.append)
            assert receipts[0].weights_digest == client.describe().layer(1).weights_digest
    with moe_cluster.Client(address, token=token, fp8=True) as client:
        answers["fp8 topk"] = client.forward(1, X, **ROUTES["topk"])
    with moe_cluster.Client(address) as client:
        assert error_of(lambda: client.forward(1, X)) is moe_cluster.UnauthenticatedError
    with moe_cluster.Client(address, token=os.environ["MOE_CLUSTER_ADMIN_TOKEN"]) as client:
        assert client.rebalance(dry_run=True)["devices"] == 2
        assert client.profile(1, max_seconds=0.1)["traces"][0]["zip"]
    return answers | asyncio.run(visit_async(address, token))


if __name__ == "__main__":
    np.savez(sys.argv[2], **visit(sys.argv[1]))
