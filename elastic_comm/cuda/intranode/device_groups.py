"""A rank's groups on the GPU in one generation: the whole one, and its children."""

import ctypes
from collections.abc import Hashable
from dataclasses import replace

from elastic_comm.backend.group import Group
from elastic_comm.core.calls import Signature
from elastic_comm.cuda.device import abi
from elastic_comm.cuda.device.driver import Device, check, cu
from elastic_comm.cuda.intranode import copy_engine
from elastic_comm.cuda.intranode.completions import CompletionTracker
from elastic_comm.cuda.intranode.context_slots import (
    WHOLE_PARAMS_OFFSET,
    ContextSlot,
    ContextSwitcher,
)
from elastic_comm.cuda.intranode.device_group import DeviceGroup, Refusal, Scratches, Unavailable


class DeviceGroups:
    """Children with the same ranks are set up once. The caller holds the launch lock."""

    def __init__(
        self, device: Device, scratches: Scratches, tracker: CompletionTracker, status: int
    ) -> None:
        self._device, self._scratches = device, scratches
        self._tracker, self._status = tracker, status
        self._known: dict[Hashable, DeviceGroup | Refusal] = {}
        self._epoch = self._context_slots = 0
        self.switcher = ContextSwitcher(self._new_context_slot())

    def _new_context_slot(self) -> ContextSlot:
        own = self._scratches.own.address
        return ContextSlot(
            self._context_slots, abi.GroupParams(epoch=self._epoch, own=own, status=self._status)
        )

    def begin(self) -> None:
        """Takes a new epoch before a slot is used again. No kernel may be running."""
        self.close()
        self._epoch, self._context_slots = self._epoch + 1, 0
        self.switcher = ContextSwitcher(self._new_context_slot())
        rank_state = abi.RankState(first_epoch=self._epoch)
        for channel in rank_state.channels:
            channel.flag = self.switcher.whole_slot.first_flag
        self._scratches.retire(self._epoch)
        self._write(0, rank_state)  # This waits for the side stream.

    def _write(self, offset: int, value: ctypes.Structure) -> None:
        stream, target = self._device.side_stream, self._scratches.own.address + offset
        source, nbytes = ctypes.addressof(value), ctypes.sizeof(value)
        check(cu.cuMemcpyHtoDAsync(target, source, nbytes, stream))
        check(cu.cuStreamSynchronize(stream))

    def find(self, group: Group) -> DeviceGroup | Refusal | None:
        """Returns None if the group has not been set up yet."""
        device_group = self._known.get(_key(group))
        if not isinstance(device_group, DeviceGroup):
            return device_group
        self._tracker.device_groups[group.numbering[1]] = device_group
        return device_group if device_group.group is group else replace(device_group, group=group)

    def connect(self, group: Group, signature: Signature) -> None:
        """Sets the group up. It is collective, on behalf of the call with that signature."""
        context_slot = self.switcher.whole_slot
        if not group.is_whole:
            self._epoch, self._context_slots = self._epoch + 1, self._context_slots + 1
            context_slot = self._new_context_slot()
        try:
            with self._device.setting_up():
                device_group = self._scratches.connect(group, signature, context_slot)
        except Unavailable as reason:
            self._known[_key(group)] = Refusal(str(reason))
            self._context_slots -= not group.is_whole
            return
        self._known[_key(group)] = device_group
        self.switcher.set_up(
            context_slot, device_group.parameters, device_group.semaphores, group.numbering[1]
        )
        # This is written only once there is a child, since on a shared GPU the copy would cost each
        # recovery a time slice.
        if self._context_slots == 1 or (self._context_slots and group.is_whole):
            with self._device.setting_up():
                self._write(WHOLE_PARAMS_OFFSET, self.switcher.whole_slot.parameters)
        if device_group.semaphores:
            call_log = copy_engine.CallLog(
                device_group.control_block, group.rank, device_group.geometry.size
            )
            has_copies = (
                device_group.geometry.uses_copy_engine or device_group.semaphores.cells is not None
            )
            self._tracker.use_semaphores(device_group.semaphores, call_log if has_copies else None)

    def share_context(self) -> bool:
        """Whether any peer so far is a thread or stream of this process."""
        return any(isinstance(g, DeviceGroup) and g.shares_context for g in self._known.values())

    def close(self) -> None:
        for device_group in self._known.values():
            if isinstance(device_group, DeviceGroup) and device_group.semaphores:
                device_group.semaphores.close()
        self._known.clear()


def _key(group: Group) -> Hashable:
    return None if group.is_whole else (type(group), *group.member_ids)
