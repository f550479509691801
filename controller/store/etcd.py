"""The etcd store: one key for each job, and pages beside it for a large record.

Pages never change. They are written first and the job's key, which lists them, last, so a swap
that takes many transactions still happens all at once or not at all.
"""

import contextlib
import hashlib
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from elastic_comm.controller.machine.records import PAGED_FORMAT_VERSION
from elastic_comm.controller.store import pages
from elastic_comm.controller.store.base import ABSENT, StoreEntry, StoreError
from elastic_comm.controller.store.etcd_client import EtcdClient
from elastic_comm.proto import control_pb2 as pb

PREFIX = b"/elastic-comm/jobs/"
PAGES_PREFIX = b"/elastic-comm/pages/"
KEYS_READ_AT_ONCE = 64
INLINE_BYTES_MAX = 128 << 10
# Half a megabyte. By default etcd takes 1.5 MiB in a request and 128 operations in a transaction.
PAGES_AT_ONCE = 16


class Fence(NamedTuple):
    """A key that exists, as created at `revision`, only while its controller leads."""

    key: bytes
    revision: int


class _Stored(NamedTuple):
    revision: int
    pages: list[tuple[str, bytes]]  # With their names.


def prefix_end(prefix: bytes) -> bytes:
    return prefix[:-1] + b"0"  # "0" follows "/".


class EtcdStore:
    """With a fence, it reads and writes nothing once the fence has fallen."""

    def __init__(self, client: EtcdClient, fence: Fence | None = None) -> None:
        self._client, self._rpc, self._fence = client, client.rpc, fence
        self._paged: dict[str, _Stored] = {}

    async def load(self) -> dict[str, StoreEntry]:
        entries, understood = {}, set()
        async for pair in self._scan(PREFIX):
            job = pair.key.removeprefix(PREFIX).decode(errors="replace")
            entries[job] = await self._entry(job, pair)
            if _index(entries[job].value or b"").format_version < PAGED_FORMAT_VERSION:
                understood.add(job)
        if self._fence is not None:
            await self._sweep(entries.keys() - understood)
        return entries

    async def swap(self, job: str, revision: int, value: bytes | None) -> StoreEntry:
        key, known = PREFIX + job.encode(), self._paged.get(job)
        old = known.pages if known and known.revision == revision else []
        new: list[tuple[str, bytes]] = []
        if value is None:
            last = [self._delete(key), self._delete(_folder(job), prefix_end(_folder(job)))]
        elif len(value) <= INLINE_BYTES_MAX:
            last = [self._put(key, value)]
        else:
            new = self._name_pages(value, old, revision)
            index = pb.PageIndex(format_version=PAGED_FORMAT_VERSION, pages=[n for n, _ in new])
            last = [self._put(key, index.SerializeToString())]
        before, after = dict(old), dict(new)
        puts = [self._put(_page_key(job, n), page) for n, page in after.items() if n not in before]
        unused = [_page_key(job, name) for name in before if name not in after]
        *first, final = _batches(puts) or [[]]
        final += last + [self._delete(each) for each in unused[:PAGES_AT_ONCE]]
        for operations in (*first, final):
            reply = await self._transact(operations, key, revision)
            if not reply.succeeded:
                pairs = reply.responses[1].response_range.kvs
                return await self._entry(job, pairs[0]) if pairs else StoreEntry(None, ABSENT)
        self._paged.pop(job, None)
        if new:
            self._paged[job] = _Stored(reply.header.revision, new)
        with contextlib.suppress(StoreError):  # The next leader sweeps up what is left.
            await self._delete_all(unused[PAGES_AT_ONCE:])
        return StoreEntry(value, ABSENT if value is None else reply.header.revision)

    async def close(self) -> None:
        await self._client.close()

    def _name_pages(
        self, value: bytes, old: list[tuple[str, bytes]], revision: int
    ) -> list[tuple[str, bytes]]:
        """Only a repeat of this swap makes these names again, so a late deletion hits no page."""
        names = {page: name for name, page in old}
        stamp = f"{self._fence.revision if self._fence else 0}-{revision}"
        return [
            (names.get(page) or f"{stamp}-{_digest(page)}", page)
            for page in pages.cut(value, (page for _, page in old))
        ]

    async def _entry(self, job: str, pair: Any) -> StoreEntry:
        """With a page missing or spoilt the value is the index, which is no valid record."""
        self._paged.pop(job, None)
        index = _index(pair.value)
        if index.format_version != PAGED_FORMAT_VERSION:
            return StoreEntry(pair.value, pair.mod_revision)
        found = {each.key: each.value async for each in self._scan(_folder(job))}
        listed = [(name, found.get(_page_key(job, name), b"")) for name in index.pages]
        if not listed or not all(name.endswith(_digest(page)) for name, page in listed):
            return StoreEntry(pair.value, pair.mod_revision)
        self._paged[job] = _Stored(pair.mod_revision, listed)
        return StoreEntry(b"".join(page for _, page in listed), pair.mod_revision)

    async def _sweep(self, spared: Iterable[str]) -> None:
        """Deletes the pages of swaps that a leader before this one did not finish."""
        used = {_page_key(job, name) for job, each in self._paged.items() for name, _ in each.pages}
        folders = tuple(_folder(job) for job in spared)
        keys = [pair.key async for pair in self._scan(PAGES_PREFIX, keys_only=True)]
        await self._delete_all([k for k in keys if k not in used and not k.startswith(folders)])

    async def _delete_all(self, keys: list[bytes]) -> None:
        for operations in _batches([self._delete(key) for key in keys]):
            await self._transact(operations)

    async def _scan(self, prefix: bytes, keys_only: bool = False) -> AsyncIterator[Any]:
        """It asks for no past revision, so compaction cannot fail it. Only the leader writes."""
        start = prefix
        while True:
            read = self._read(
                start, range_end=prefix_end(prefix), limit=KEYS_READ_AT_ONCE, keys_only=keys_only
            )
            found = (await self._transact([read])).responses[0].response_range
            for pair in found.kvs:
                yield pair
            if not found.more:
                return
            start = found.kvs[-1].key + b"\0"

    async def _transact(self, operations: list[Any], key: bytes = b"", revision: int = 0) -> Any:
        """If `key` is not at `revision`, the reply's second response has what it holds."""
        rpc, fence = self._rpc, self._fence
        # etcd gives a missing key the revision 0, which is ABSENT.
        conditions = [rpc.Compare(key=key, target="MOD", mod_revision=revision)] if key else []
        if fence is not None:
            standing = rpc.Compare(key=fence.key, target="CREATE", create_revision=fence.revision)
            conditions.append(standing)
        reads = [self._read(fence.key if fence else PREFIX), self._read(key or PREFIX)]
        request = rpc.TxnRequest(compare=conditions, success=operations, failure=reads)
        reply = await self._client.call("Txn", request)
        if fence is not None and not reply.succeeded:
            pairs = reply.responses[0].response_range.kvs
            if not pairs or pairs[0].create_revision != fence.revision:
                raise StoreError("this controller no longer leads")
        return reply

    def _read(self, key: bytes, **options: Any) -> Any:
        return self._rpc.RequestOp(request_range=self._rpc.RangeRequest(key=key, **options))

    def _put(self, key: bytes, value: bytes) -> Any:
        return self._rpc.RequestOp(request_put=self._rpc.PutRequest(key=key, value=value))

    def _delete(self, key: bytes, end: bytes = b"") -> Any:
        request = self._rpc.DeleteRangeRequest(key=key, range_end=end)
        return self._rpc.RequestOp(request_delete_range=request)


def _index(value: bytes) -> pb.PageIndex:
    """Of a record it reads the format's version."""
    try:
        return pb.PageIndex.FromString(value)
    except DecodeError:
        return pb.PageIndex()


def _batches(operations: list[Any]) -> list[list[Any]]:
    return [operations[n : n + PAGES_AT_ONCE] for n in range(0, len(operations), PAGES_AT_ONCE)]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _folder(job: str) -> bytes:
    return PAGES_PREFIX + f"{_digest(job.encode())}/".encode()  # A job's name may contain "/".


def _page_key(job: str, name: str) -> bytes:
    return _folder(job) + name.encode()
