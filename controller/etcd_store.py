"""The etcd store, through aetcd's generated stubs on channels of our own.

aetcd's client class takes a single endpoint; its stubs let us move on to the next one.
"""

from collections.abc import Sequence
from typing import Any

import grpc

from elastic_comm.config import join_address, split_address
from elastic_comm.controller.store import ABSENT, Entry, StoreError
from elastic_comm.errors import ConfigError

PREFIX = b"/elastic-comm/jobs/"
_PREFIX_END = PREFIX[:-1] + b"0"  # "0" follows "/".
CALL_TIMEOUT_S = 2.0
PAGE_JOBS = 64
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's own back-off grows to two minutes, which a waiting job would have to sit out.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)


def _endpoint(url: str) -> str:
    if url.strip().startswith("https://"):
        raise ConfigError(f"the etcd URL {url!r} asks for TLS, which is not supported")
    try:
        return join_address(*split_address(url.strip().removeprefix("http://").removesuffix("/")))
    except ConfigError:
        raise ConfigError(f"the etcd URL {url!r} is not http://HOST:PORT") from None


class EtcdStore:
    def __init__(self, urls: Sequence[str]) -> None:
        self._endpoints = [_endpoint(url) for url in urls]
        try:
            from aetcd import rpc
        except ImportError:
            raise ConfigError("etcd needs the aetcd package: pip install aetcd") from None
        self._rpc = rpc
        self._channels = [
            grpc.aio.insecure_channel(f"dns:///{endpoint}", _CHANNEL_OPTIONS)
            for endpoint in self._endpoints
        ]
        self._stubs = [rpc.KVStub(channel) for channel in self._channels]
        self._preferred = 0

    async def load(self) -> dict[str, Entry]:
        entries = {}
        start = PREFIX
        while True:
            request = self._rpc.RangeRequest(key=start, range_end=_PREFIX_END, limit=PAGE_JOBS)
            page = await self._call("Range", request)
            for pair in page.kvs:
                job = pair.key.removeprefix(PREFIX).decode(errors="replace")
                entries[job] = Entry(pair.value, pair.mod_revision)
            if not page.more:
                return entries
            start = page.kvs[-1].key + b"\0"

    async def swap(self, job: str, revision: int, value: bytes | None) -> Entry:
        rpc, key = self._rpc, PREFIX + job.encode()
        if value is None:
            change = rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=key))
        else:
            change = rpc.RequestOp(request_put=rpc.PutRequest(key=key, value=value))
        # etcd gives a missing key the revision 0, which is ABSENT.
        unchanged = rpc.Compare(
            key=key, target=rpc.Compare.MOD, result=rpc.Compare.EQUAL, mod_revision=revision
        )
        read = rpc.RequestOp(request_range=rpc.RangeRequest(key=key))
        request = rpc.TxnRequest(compare=[unchanged], success=[change], failure=[read])
        reply = await self._call("Txn", request)
        if reply.succeeded:
            return Entry(value, ABSENT if value is None else reply.header.revision)
        pairs = reply.responses[0].response_range.kvs
        return Entry(pairs[0].value, pairs[0].mod_revision) if pairs else Entry(None, ABSENT)

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def _call(self, method: str, request: object) -> Any:
        """Tries each endpoint once, starting with the one that answered last."""
        problem = "does not answer"
        first, count = self._preferred, len(self._stubs)
        for index in ((first + offset) % count for offset in range(count)):
            try:
                reply = await getattr(self._stubs[index], method)(request, timeout=CALL_TIMEOUT_S)
            except grpc.aio.AioRpcError as error:
                silent = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
                if error.code() not in silent:
                    problem = f"refused a request ({error.details()})"
            else:
                self._preferred = index
                return reply
        raise StoreError(f"etcd at {', '.join(self._endpoints)} {problem}")
