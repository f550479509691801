"""The host's services to the GPU backends."""

import concurrent.futures
import time
from collections.abc import Sequence

from elastic_comm.backend.group import SIGNAL_CHECK_SECONDS, Group
from elastic_comm.core._engine import FaultKind
from elastic_comm.core.calls import Purpose, Signature
from elastic_comm.membership.control_thread import on_control_thread

_NUMBER = (1 << 32) - 1  # Of a call. Its lane lies above.


class GroupFabric:
    def __init__(self, group: Group, whole: "GroupFabric | None" = None) -> None:
        """A child's comes with that of its generation."""
        self._whole, self.is_whole = whole, whole is None and group.is_whole
        self.group, self._agent, self._generation = group, group.agent, group.generation
        self.number: int = group.generation.number
        self.rank: int = group.rank
        self.member_ids: Sequence[str] = [group.generation.member_ids[r] for r in group.members]
        self.numbering = group.generation.native, group.lane, -1, group.size

    @property
    def whole(self) -> "GroupFabric":
        return self._whole or self

    def shares_memory(self) -> bool:
        return len(set(self.group.topology.domains)) == 1

    def exchange(self, signature: Signature, row: bytes) -> list[bytes]:
        # A rank that makes another call then learns of the user's call, not of this exchange.
        self.note_call(signature)
        return self.group.exchange(Purpose.CUDA_SETUP, row)

    def offer(self, name: str, descriptor: int) -> None:
        self._agent.links.offers[name] = descriptor

    def withdraw(self, name: str) -> None:
        self._agent.links.offers.pop(name, None)

    def fetch(self, rank: int, name: str) -> int:
        descriptor = self.try_fetch(rank, name)
        if descriptor is None:
            self._generation.revoke(FaultKind.CLOSED, self.group.members[rank])
            raise self.group.error()
        return descriptor

    def try_fetch(self, rank: int, name: str) -> int | None:
        rank = self.group.members[rank]
        fetching = self._agent.call(self._agent.links.fetch(self._generation.members[rank], name))
        deadline = time.monotonic() + self._agent.config.timeout
        try:
            while not concurrent.futures.wait([fetching], SIGNAL_CHECK_SECONDS / 4).done:
                if time.monotonic() >= deadline:
                    self._generation.revoke(FaultKind.SILENT, rank)
                if error := self.error():
                    raise error
            return int(fetching.result())
        except ConnectionError:
            return None
        finally:
            fetching.cancel()

    def note_call(self, signature: Signature) -> int:
        return self._generation.native.enter(signature, False, self.group.lane)

    def is_stopped(self) -> bool:
        return self._generation.native.stopped

    def report_mismatch(self, call_number: int, rank: int) -> None:
        self._generation.revoke(FaultKind.MISMATCH, self.group.members[rank], call_number)

    def report_timeout(self, call_number: int, rank: int) -> None:
        if not call_number & _NUMBER:
            call_number |= self._generation.native.entered_by_lane().get(call_number >> 32, 0)
        self._generation.revoke(FaultKind.TIMEOUT, self.group.members[rank], call_number)

    def report_failure(self, detail: str) -> None:
        self._generation.revoke_because(f"failed: {detail}")

    def check_for_deserters(self) -> None:
        self._generation.native.check_for_deserters()

    def error(self) -> BaseException | None:
        self.check_for_deserters()
        if not self._generation.native.stopped:
            return None
        return self.group.error(may_block=not on_control_thread())
