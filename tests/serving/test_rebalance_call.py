"""Who may ask for a rebalance, and when."""

import asyncio

import pytest

import moe_cluster
from moe_cluster.serving.frontend.access import Access

TOKEN, ADMIN = "client-" * 4, "admin-" * 4


def test_it_needs_the_admin_token(make_front):
    address = make_front(access=Access((TOKEN,), (ADMIN,))).address

    async def ask(token):
        async with moe_cluster.AsyncClient(address, token=token) as client:
            return await client.rebalance(dry_run=True)

    with pytest.raises(moe_cluster.PermissionDeniedError):
        asyncio.run(ask(TOKEN))
    assert [(plan["layer"], plan["moves"]) for plan in asyncio.run(ask(ADMIN))["layers"]] == [(1, []), (3, [])]


def test_a_service_without_a_policy_refuses(front):
    front.run(front.server.open(front.weights, front.layout, None, front))
    with pytest.raises(moe_cluster.Error, match=r"FAILED_PRECONDITION.*--deterministic"):
        front.client.rebalance()
