"""Where spend is kept: a SQLite file for one gateway, Redis or Valkey for several. Amounts are billionths of a USD."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from decisiond.errors import StartupError

if TYPE_CHECKING:
    import redis.asyncio

_FILE_FORMAT = 1
_KEY_PREFIX = "decisiond:spend:1"
# Spend is two counters that only grow, so that what a gateway last saw can repair a store that has lost recent writes.
# ARGV: the amount's size, the counter that it goes to, the limit (or -1), and both counters as last seen.
_ADD_SCRIPT = """
local function count(name) return tonumber(redis.call('HGET', KEYS[1], name) or 0) end
if count('added') < tonumber(ARGV[4]) then redis.call('HSET', KEYS[1], 'added', ARGV[4]) end
if count('returned') < tonumber(ARGV[5]) then redis.call('HSET', KEYS[1], 'returned', ARGV[5]) end
local fits = tonumber(ARGV[3]) < 0 or count('added') - count('returned') + tonumber(ARGV[1]) <= tonumber(ARGV[3])
if fits then redis.call('HINCRBY', KEYS[1], ARGV[2], ARGV[1]) end
return {fits and 1 or 0, count('added'), count('returned')}
"""


class Ledger(Protocol):
    async def add(self, tenant: str, period: str, amount: int, limit: int | None) -> tuple[bool, int]:
        """In one step, and only if the total stays within the limit. Gives whether it did, and the total."""

    async def close(self) -> None: ...


class FileLedger:
    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > _FILE_FORMAT:
                raise StartupError(f"{path} was written by a later release of decisiond; use that release")
            self._database.executescript(
                f"""
                PRAGMA journal_mode = WAL;
                CREATE TABLE IF NOT EXISTS spend (
                    tenant TEXT, period TEXT, nano_usd INTEGER NOT NULL, PRIMARY KEY (tenant, period)
                );
                PRAGMA user_version = {_FILE_FORMAT};
                """
            )
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot keep spend in {path}: {error}; set `store.file` or `store.url`") from None
        self._thread = ThreadPoolExecutor(1, "ledger")

    async def add(self, tenant: str, period: str, amount: int, limit: int | None) -> tuple[bool, int]:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._add, tenant, period, amount, limit)

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._database.close)
        self._thread.shutdown()

    def _add(self, tenant: str, period: str, amount: int, limit: int | None) -> tuple[bool, int]:
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")
            row = database.execute(
                "SELECT nano_usd FROM spend WHERE tenant = ? AND period = ?", (tenant, period)
            ).fetchone()
            total = row[0] if row else 0
            if limit is not None and total + amount > limit:
                return False, total
            database.execute("INSERT OR REPLACE INTO spend VALUES (?, ?, ?)", (tenant, period, total + amount))
            return True, total + amount


class RedisLedger:
    def __init__(self, client: redis.asyncio.Redis) -> None:
        self._client = client
        self._add = client.register_script(_ADD_SCRIPT)
        self._last_seen: dict[str, tuple[int, int]] = {}

    async def add(self, tenant: str, period: str, amount: int, limit: int | None) -> tuple[bool, int]:
        key = f"{_KEY_PREFIX}:{period}:{tenant}"
        change = abs(amount), "returned" if amount < 0 else "added", -1 if limit is None else limit
        was_added, added, returned = await self._add([key], [*change, *self._last_seen.get(key, (0, 0))])
        self._last_seen[key] = max(self._last_seen.get(key, (0, 0)), (added, returned))
        return bool(was_added), added - returned

    async def close(self) -> None:
        await self._client.aclose()
