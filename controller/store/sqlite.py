"""The embedded store: SQLite in a file or in memory."""

import asyncio
import contextlib
import errno
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from elastic_comm.controller.store.base import ABSENT, StoreEntry, StoreError

FILE_NAME = "controller.sqlite"
LOCK_TIMEOUT_SECONDS = 2.0
# The exclusive lock, taken by the first transaction and kept, shuts out a second controller.
_SETUP = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS jobs (
        revision INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL UNIQUE,
        record BLOB NOT NULL
    );
    COMMIT;
"""

T = TypeVar("T")


class SqliteStore:
    """One thread owns the connection, so a slow disk never holds up the event loop."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._path = ":memory:" if directory is None else str(directory.absolute() / FILE_NAME)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="elastic-comm-store")
        self._database: sqlite3.Connection | None = None

    async def load(self) -> dict[str, StoreEntry]:
        def read(database: sqlite3.Connection) -> dict[str, StoreEntry]:
            rows = database.execute("SELECT name, record, revision FROM jobs")
            return {name: StoreEntry(value, revision) for name, value, revision in rows}

        return await self._transact(read)

    async def swap(self, job: str, revision: int, value: bytes | None) -> StoreEntry:
        def write(database: sqlite3.Connection) -> StoreEntry:
            query = "SELECT record, revision FROM jobs WHERE name = ?"
            current = StoreEntry(*(database.execute(query, [job]).fetchone() or (None, ABSENT)))
            if current.revision != revision:
                return current
            if value is None:
                database.execute("DELETE FROM jobs WHERE name = ?", [job])
                return StoreEntry(None, ABSENT)
            cursor = database.execute(
                "REPLACE INTO jobs (name, record) VALUES (?, ?)", [job, value]
            )
            assert cursor.lastrowid is not None
            return StoreEntry(value, cursor.lastrowid)

        return await self._transact(write)

    async def close(self) -> None:
        def disconnect() -> None:
            if self._database is not None:
                self._database.close()

        await asyncio.wrap_future(self._thread.submit(disconnect))
        self._thread.shutdown()

    async def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transact() -> T:
            self._database = self._database or self._connect()
            with self._database:
                return work(self._database)

        try:
            return await asyncio.wrap_future(self._thread.submit(transact))
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise StoreError(f"another controller is using {self._directory}") from None
            raise StoreError(f"cannot use {self._path}: {error}") from None
        except OSError as error:
            reason = (
                "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            )
            raise StoreError(f"cannot keep data in {self._directory}: {reason}") from None

    def _connect(self) -> sqlite3.Connection:
        if self._directory is not None:
            _keep_private(self._directory)
        database = sqlite3.connect(self._path, timeout=LOCK_TIMEOUT_SECONDS)
        try:
            database.executescript(_SETUP)
        except sqlite3.Error:
            database.close()
            raise
        return database


def _keep_private(directory: Path) -> None:
    """Records hold each run's secret. A folder that exists may have other uses, and stays as it is.

    SQLite gives the files that it makes beside the database the same permissions.
    """
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (directory / FILE_NAME).touch(0o600, exist_ok=False)
    for file in (directory / (FILE_NAME + ending) for ending in ("", "-wal", "-shm", "-journal")):
        with contextlib.suppress(FileNotFoundError):
            if file.stat().st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, f"{file.name} belongs to another user")
            file.chmod(0o600)
