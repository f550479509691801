"""Renews a lease in etcd from a thread of its own.

On the event loop a renewal would queue behind thousands of workers' messages, and a leader would be
deposed for being busy.
"""

import functools
import math
import threading
import time
from typing import Any

import grpc

from elastic_comm.controller.store.etcd_client import CALL_TIMEOUT_SECONDS, EtcdClient

RENEWALS_PER_LEASE = 4
LOOP_HUNG_AFTER_SECONDS = 30.0
_METHOD = "/etcdserverpb.Lease/LeaseKeepAlive"


class EtcdLease:
    """Each renewal goes to every member, so none that is frozen or cut off can delay it."""

    def __init__(self, client: EtcdClient, seconds: int) -> None:
        self.id, self.seconds = 0, seconds
        self.renewed_at = -math.inf  # When the latest renewal that succeeded was sent.
        self._client = client
        self._wanted_at = time.monotonic()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="elastic-comm-lease", daemon=True)

    async def acquire(self) -> None:
        """Takes a new lease in place of the last."""
        began, request = time.monotonic(), self._client.rpc.LeaseGrantRequest(TTL=self.seconds)
        granted = await self._client.call("LeaseGrant", request)
        self.id, self.seconds, self.renewed_at = granted.ID, granted.TTL, began  # It may give more.
        if self._thread.ident is None:
            self._thread.start()

    def still_wanted(self) -> None:
        """Unless the event loop keeps calling this, the lease is left to run out."""
        self._wanted_at = time.monotonic()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.ident is not None:
            self._thread.join(CALL_TIMEOUT_SECONDS)

    def _keep(self) -> None:
        while not self._stopped.is_set():
            certificates = self._client.certificates
            channels = self._client.open_channels(grpc)
            while certificates is self._client.certificates and not self._stopped.is_set():
                if time.monotonic() < self._wanted_at + LOOP_HUNG_AFTER_SECONDS:
                    self._renew(channels)
                self._stopped.wait(self.seconds / RENEWALS_PER_LEASE)
            for channel in channels:
                channel.close()

    def _renew(self, channels: list[grpc.Channel]) -> None:
        request = self._client.rpc.LeaseKeepAliveRequest(ID=self.id).SerializeToString()
        for channel in channels:
            # On the wire, a stream of one message each way is a unary call.
            call: Any = channel.unary_unary(_METHOD)
            answered = functools.partial(self._answered, time.monotonic())
            future = call.future(
                request, timeout=CALL_TIMEOUT_SECONDS, metadata=self._client.metadata()
            )
            future.add_done_callback(answered)

    def _answered(self, sent_at: float, future: Any) -> None:
        if future.cancelled() or future.exception() is not None:
            return
        # For a lease that has run out etcd answers with no time, and not with an error.
        if self._client.rpc.LeaseKeepAliveResponse.FromString(future.result()).TTL > 0:
            self.renewed_at = max(self.renewed_at, sent_at)
