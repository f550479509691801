"""PyTorch's `reconfigure`: a group whose members its user changes, as torchft does."""

import json
import socket
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from elastic_comm.api.communicator import Communicator
from elastic_comm.api.integration import Integration
from elastic_comm.config import Config
from elastic_comm.torch.backend.process_group import ElasticGroup
from elastic_comm.torch.backend.rendezvous import address_towards, connect
from elastic_comm.torch.backend.work import FAILURES, Work, for_torch, seconds_of
from elastic_comm.torch.backend.world import World


class ReconfigurableGroup(ElasticGroup):
    """It has no peers, and refuses collectives, until its first `reconfigure`."""

    supports_reconfigure = True

    def __init__(self, description: Any, gpu: int | None) -> None:
        seconds, self._gpu = description.timeout.total_seconds(), gpu
        alone = connect(None, 0, 1, seconds, None, is_default=False)
        alone.revoke()
        place = description.group_rank, description.group_size
        world = World(alone, blocking_wait=True)
        super().__init__(world, description.group_id, None, *place, seconds)
        self._meeting = Meeting(description.store)

    def getRank(self) -> int:
        return self._rank

    def getSize(self) -> int:
        return self._size

    def get_reconfigure_handle(self) -> str:
        return self._meeting.handle

    def reconfigure(self, opts: Any) -> Work:
        """It blocks until the members have met. Work in flight fails, here and on the old peers."""
        handles = self._meeting.ordered(opts.uuid, opts.handles)
        self.world.comm.abort()
        self.world.close()
        try:
            seconds = seconds_of(opts.timeout) or self._timeout
            comm = self._meeting.connect(opts.uuid, handles, seconds, self._gpu)
        except FAILURES as error:
            raise for_torch(error) from None
        Integration(comm).promise_unchanged_sends()
        self.world = World(comm, blocking_wait=True)
        self._rank, self._size = comm.rank, comm.size
        return Work([], self._finishers[None])


class Meeting:
    """Members share nothing but their handles, so each serves a store, and rank 0's is used."""

    def __init__(self, first_store: Any) -> None:
        host = Config.load().address or address_towards(first_store)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port, options = listener.getsockname()[1], {"wait_for_workers": False}
        self._store = dist.TCPStore(
            host, port, is_master=True, master_listen_fd=listener.detach(), **options
        )
        self.handle = json.dumps(["elastic-comm", host, port, uuid.uuid4().hex])
        self._used: set[int] = set()

    def ordered(self, number: int, handles: Any) -> list[str]:
        """The handles by rank. Raises before anything has changed."""
        found = list(handles) if isinstance(handles, list | tuple) else sorted(handles)
        if found.count(self.handle) != 1 or len(set(found)) < len(found):
            raise ValueError("reconfigure needs each member's handle once, this one's among them")
        if not all(each.startswith('["elastic-comm"') for each in found):
            raise ValueError("reconfigure was given a handle of another backend")
        if number in self._used:
            raise ValueError(f"this group has had the uuid {number}; pass a new one each time")
        self._used.add(number)
        return found

    def connect(
        self, number: int, handles: list[str], seconds: float, gpu: int | None
    ) -> Communicator:
        _, host, port, _ = json.loads(handles[0])
        store = dist.PrefixStore(
            str(number), dist.TCPStore(host, port, timeout=timedelta(seconds=seconds))
        )
        return connect(
            store, handles.index(self.handle), len(handles), seconds, gpu, is_default=False
        )
