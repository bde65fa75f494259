"""What the front-ends of one `--group` keep in their Ray cluster, which outlives each of them."""

import json
import secrets
from typing import Any

from ray.experimental import internal_kv

from moe_cluster.errors import require_private_names

_NAMES = "_internal_kv_get", "_internal_kv_put", "_internal_kv_list", "_internal_kv_del"

require_private_names(internal_kv, *_NAMES, library="'ray==2.61.*'")


class FrontEndGroup:
    """Each method blocks."""

    def __init__(self, name: str) -> None:
        self._namespace = f"moe-cluster/{name}"
        self._own = f"member/{secrets.token_hex(8)}"

    def version(self) -> dict[str, Any] | None:
        return self._get("version")

    def set_version(self, version: dict[str, Any]) -> None:
        self._put("version", version)

    def report(self, state: dict[str, Any]) -> None:
        self._put(self._own, state)

    def others(self) -> dict[str, dict[str, Any]]:
        """What each other front-end has last reported. Some may have ended since."""
        keys = [key.decode() for key in internal_kv._internal_kv_list("member/", namespace=self._namespace)]
        return {key: state for key in keys if key != self._own and (state := self._get(key))}

    def remove(self, member: str) -> None:
        internal_kv._internal_kv_del(member, namespace=self._namespace)

    def _get(self, key: str) -> dict[str, Any] | None:
        stored = internal_kv._internal_kv_get(key, namespace=self._namespace)
        return json.loads(stored) if stored else None

    def _put(self, key: str, value: dict[str, Any]) -> None:
        internal_kv._internal_kv_put(key, json.dumps(value), namespace=self._namespace)
