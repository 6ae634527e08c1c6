"""Shared rows in Redis, where every replica reads the same ones."""

import time
from importlib.resources import files
from typing import Any

from gateway.store.redis.connection import RedisConnection
from gateway.store.rows import KEPT_S, Row

_SCRIPT = files(__package__).joinpath("rows.lua").read_text()


class RedisRows:
    def __init__(self, connection: RedisConnection, name: str) -> None:
        self._connection = connection
        self._key = connection.address.key(name, "1:")  # the format's version

    async def changed_since(self, revision: int) -> list[Row]:
        rows = await self._call("changed_since", revision)
        return [Row(name.decode(), int(float(at)), body) for name, at, body in rows]

    async def get(self, row_id: str) -> Row | None:
        revision, body = await self._call("get", row_id)
        return Row(row_id, int(float(revision)), body) if float(revision) else None

    async def replace(self, row_id: str, revision: int, body: bytes) -> int | None:
        now = time.time_ns() // 1000
        new = await self._call("replace", row_id, revision, body, now, KEPT_S * 10**6)
        return int(new) if new else None

    async def spend(self, row_id: str, tokens: int, allowed: int | None) -> bool:
        limit = () if allowed is None else (allowed,)
        return bool(await self._call("spend", row_id, int(time.time() // 60), tokens, *limit))

    async def claim(self, key: str, ttl_s: float) -> bool:
        command = ("SET", f"{self._key}claim:{key}", 1, "NX", "EX", max(1, int(ttl_s)))
        return bool((await self._connection.run(command))[0])

    async def is_claimed(self, key: str) -> bool:
        return bool((await self._connection.run(("EXISTS", f"{self._key}claim:{key}")))[0])

    async def _call(self, operation: str, *arguments: Any) -> Any:
        (result,) = await self._connection.run(
            ("EVAL", _SCRIPT, 1, self._key, operation, *arguments)
        )
        return result
