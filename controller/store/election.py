"""The election among the controllers of one etcd cluster.

Each keeps a key alive with a lease, and the oldest key leads. A leader therefore stays one for as
long as its key exists, which makes that key the fence of its writes. Replicas poll and do not
watch, so there is no watch to be compacted or to fall silent on a frozen member.
"""

import contextlib
import json
import os
import uuid
from typing import Any, NamedTuple

from elastic_comm.controller.store.base import StoreError
from elastic_comm.controller.store.etcd import Fence, prefix_end
from elastic_comm.controller.store.etcd_client import EtcdClient
from elastic_comm.controller.store.lease import EtcdLease
from elastic_comm.util.boot import boot_id

PREFIX = b"/elastic-comm/replicas/"


class ElectionState(NamedTuple):
    fence: Fence | None  # Present for the leader.
    leader: str  # Its address, if it has given one.
    entered: bool
    rivals: int


class Election:
    """`place` is where this controller listens, such that no other can while it runs."""

    def __init__(self, client: EtcdClient, address: str, place: str, lease_seconds: int) -> None:
        self.lease = EtcdLease(client, lease_seconds)
        self._client, self._rpc = client, client.rpc
        self._place = place
        fields = {"address": address, "place": place, "process": uuid.uuid4().hex}
        self._value = json.dumps(fields).encode()

    async def succeed_former_self(self) -> None:
        """Whoever listened at this very place has ended, so its lease need not be waited out."""
        for pair in await self._candidates():
            if _field(pair.value, "place") == self._place:
                await self._revoke(pair.lease)

    async def enter(self) -> None:
        """Joins the end of the queue, and gives up any place that it had."""
        if self.lease.id:
            await self._revoke(self.lease.id)
        await self.lease.acquire()
        rpc, lease = self._rpc, self.lease.id
        put = rpc.PutRequest(key=PREFIX + b"%x" % lease, value=self._value, lease=lease)
        await self._client.call("Txn", rpc.TxnRequest(success=[rpc.RequestOp(request_put=put)]))

    async def look(self) -> ElectionState:
        candidates = await self._candidates()
        rivals = sum(pair.value != self._value for pair in candidates)
        entered = any(pair.lease == self.lease.id for pair in candidates)
        if not candidates:
            return ElectionState(None, "", entered, rivals)
        first = min(candidates, key=lambda pair: pair.create_revision)
        if first.lease == self.lease.id:
            return ElectionState(Fence(first.key, first.create_revision), "", entered, rivals)
        address = _field(first.value, "address")
        return ElectionState(None, address if address.isascii() else "", entered, rivals)

    async def resign(self) -> None:
        self.lease.stop()
        if self.lease.id:
            await self._revoke(self.lease.id)

    async def _revoke(self, lease: int) -> None:
        with contextlib.suppress(StoreError):  # It runs out by itself, or already has.
            await self._client.call("LeaseRevoke", self._rpc.LeaseRevokeRequest(ID=lease))

    async def _candidates(self) -> list[Any]:
        request = self._rpc.RangeRequest(key=PREFIX, range_end=prefix_end(PREFIX))
        # A stray key without a lease would lead for ever.
        return [pair for pair in (await self._client.call("Range", request)).kvs if pair.lease]


def place_of(listen: str) -> str:
    """Host names may repeat, so it goes by the running kernel and the network namespace."""
    try:
        return f"{boot_id()} {os.stat('/proc/self/ns/net').st_ino} {listen}"
    except OSError:
        return uuid.uuid4().hex


def _field(value: bytes, name: str) -> str:
    try:
        text = str(json.loads(value)[name])
    except (ValueError, KeyError, TypeError):
        return ""
    return text if text.isprintable() else ""
