"""A call in the form that its kernel takes. It holds no array, so it can be cached and reused."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from elastic_comm.backend.tuned import choice_for
from elastic_comm.core import _engine, validate
from elastic_comm.core.arrays import View, overlap
from elastic_comm.core.calls import REDUCING, Collective, Signature
from elastic_comm.cuda.device import abi, arrays
from elastic_comm.cuda.device.driver import Arguments, device_at
from elastic_comm.cuda.intranode import host_copies, plans
from elastic_comm.cuda.intranode.device_group import DeviceGroup
from elastic_comm.cuda.intranode.plans import KernelProtocol
from elastic_comm.cuda.intranode.symmetric_memory import Regions

AddressRange = tuple[int, int]  # The lowest address, and the one past the highest.


@dataclass(slots=True, eq=False)
class PreparedLaunch:
    device_group: DeviceGroup
    signature: Signature
    protocol: KernelProtocol
    digest: int
    call: abi.KernelCall
    arguments: Arguments
    kernels: dict[str, Any]
    function: Any  # None for the copy engine.
    channels: int
    threads: int
    phase_launches: int  # 0 if one launch runs all phases.
    reads: AddressRange
    writes: AddressRange
    # False while it stages an array that becomes zero-copy once all peers have mapped it.
    is_final: bool
    shared_bytes: int = 0
    # Without a function, this queues the call on the given stream instead of the copy engine.
    enqueue: Callable[[int], None] | None = None
    native: _engine.DeviceJob = field(init=False)

    def __post_init__(self) -> None:
        kernel = None
        if self.function is not None:
            shape = self.channels, self.threads, self.shared_bytes
            kernel = self.arguments.kernel(self.function, *shape)
        self.native = _engine.DeviceJob(self.signature, kernel, *self.device_group.group.numbering)

    def depends_on(self, other: "PreparedLaunch") -> bool:
        pairs = (self.reads, other.writes), (self.writes, other.reads), (self.writes, other.writes)
        return any(ours[0] < theirs[1] and theirs[0] < ours[1] for ours, theirs in pairs)


def build(
    device: int,
    device_group: DeviceGroup,
    launch: abi.Launch,
    kernels: dict[str, Any],
    regions: Regions,
    call: validate.Call,
    capturing: bool,
) -> PreparedLaunch:
    # A graph would replay the same semaphore values, so in a graph the kernel does all the waiting.
    geometry = (
        device_group.geometry._replace(uses_copy_engine=False)
        if capturing
        else device_group.geometry
    )
    geometry = plans.tuned(geometry, choice_for(device_group.group.gpu_table, call.signature))
    planned = plans.plan_for(geometry, call.signature, call.lengths, call.input is call.output)
    described, zero_copy = abi.KernelCall(plan=planned.plan), abi.ZeroCopyBuffers()
    if call.input:
        arrays.describe(call.input, described.input)
    if call.output:
        arrays.describe(call.output, described.output)
    has_phases = (
        planned.protocol in (KernelProtocol.PHASES, KernelProtocol.RING)
        and not planned.plan.pairwise
    )
    uses_semaphores = device_group.waits_in_stream and has_phases and not capturing
    arguments, is_final = Arguments(device_group.parameters, launch, described), True
    protocol, function, enqueue = planned.protocol, kernels.get(planned.protocol), None
    shared_bytes = 0
    if (
        uses_semaphores
        and protocol is KernelProtocol.PHASES
        and host_copies.carries(device_group, call.signature)
    ):
        protocol, function = KernelProtocol.COPY_ENGINE, None
        enqueue = host_copies.plan(device, device_group, call, described)
    elif planned.protocol is KernelProtocol.LL and (
        dense := _as_dense(call, planned.plan, geometry)
    ):
        arguments, function = Arguments(device_group.parameters, launch, dense), kernels["dense"]
    elif planned.protocol is KernelProtocol.PHASES:
        short = None if uses_semaphores else _as_round(call, planned.plan, geometry)
        arguments = Arguments(device_group.parameters, launch, short or described, zero_copy)
        if short:
            function = kernels["round"]
        elif planned.is_bulk:
            function, shared_bytes = kernels["bulk"], device_at(device).bulk_shared_bytes
        # Zero-copy adds a barrier, which a host that launches each phase could not foresee.
        is_final = uses_semaphores or _offer_zero_copy(
            zero_copy, regions, call, planned.plan, device_group
        )
    return PreparedLaunch(
        device_group,
        call.signature,
        protocol,
        planned.plan.digest,
        described,
        arguments,
        kernels,
        function,
        planned.channels,
        planned.threads,
        planned.phases if uses_semaphores else 0,
        call.input.span() if call.input else (0, 0),
        call.output.span() if call.output else (0, 0),
        is_final,
        shared_bytes,
        enqueue,
    )


def _whole_packs(call: validate.Call) -> tuple[int, int, int] | None:
    """The input, output and length of an all_reduce of contiguous, aligned, whole packs."""
    source, target = call.input, call.output
    if call.signature.collective != Collective.ALL_REDUCE:
        return None
    if not (source and target and source.contiguous and target.contiguous):
        return None
    if (source.address | target.address | source.nbytes) % abi.PACK_BYTES:
        return None
    return source.address, target.address, source.nbytes // abi.PACK_BYTES


def _as_dense(
    call: validate.Call, plan: abi.KernelPlan, geometry: plans.Geometry
) -> abi.DenseCall | None:
    source, target, size = call.input, call.output, geometry.size
    views, nbytes = [view for view in (source, target) if view], plan.sent[0].bytes
    if call.lengths or size > abi.LINES_IN_FLIGHT or nbytes % abi.WORD_BYTES:
        return None
    if any(not view.contiguous or view.address % abi.WORD_BYTES for view in views):
        return None
    sources = plans.members(plan.sources, size)
    if call.signature.collective in REDUCING and target:
        sources = list(range(size))
    return abi.DenseCall(
        input=source.address if source else 0,
        output=target.address if target else 0,
        digest=plan.digest,
        words=nbytes // abi.WORD_BYTES,
        divisor=plan.divisor,
        input_stride=plan.sent[1].offset // abi.WORD_BYTES,
        output_stride=plan.received[1].offset // abi.WORD_BYTES,
        targets=sum(1 << rank for rank in plans.members(plan.targets, size)),
        sources=sum(1 << rank for rank in sources),
    )


def _as_round(
    call: validate.Call, plan: abi.KernelPlan, geometry: plans.Geometry
) -> abi.RoundCall | None:
    whole, cell = _whole_packs(call), plan.staged.cell_packs
    if whole is None or whole[2] == 0 or plan.is_long or geometry.size > abi.ROUND_RANKS_MAX:
        return None
    if not plan.staged.phases == plan.direct.phases == plan.hops + 1:
        return None
    source, target, packs = whole
    share = plan.sent[0].bytes // abi.PACK_BYTES if plan.hops == 2 else 0
    return abi.RoundCall(source, target, plan.digest, packs, share, cell, plan.divisor)


def _offer_zero_copy(
    zero_copy: abi.ZeroCopyBuffers,
    regions: Regions,
    call: validate.Call,
    plan: abi.KernelPlan,
    device_group: DeviceGroup,
) -> bool:
    """Fills in the zero-copy buffers. Returns False if more will be possible later."""
    geometry = device_group.geometry
    source, target, size = call.input, call.output, geometry.size
    own = [plan.sent[geometry.rank].offset] * size
    is_one_shot = call.signature.collective == Collective.ALL_REDUCE and plan.hops == 1
    inputs: list[int] | None = [abi.NOTHING_TO_STAGE] * size
    if plan.targets.count and source is not None:
        if not device_group.is_connected:
            return True
        if is_one_shot and target and overlap(source, target):
            return True  # Peers would read what this rank overwrites.
        offsets = [part.offset for part in plan.sent[:size]] if plan.cell_stride else own
        inputs = _addresses(regions, device_group, source, offsets)
    if inputs is None:
        return False
    zero_copy.input[: len(inputs)] = inputs
    if not (inputs and target and plan.hops == 2 and device_group.is_connected):
        return True
    outputs = _addresses(regions, device_group, target, own)
    zero_copy.output[: len(outputs or ())] = outputs or []
    return outputs is not None


def _addresses(
    regions: Regions, device_group: DeviceGroup, view: View, offsets: list[int]
) -> list[int] | None:
    """Where each rank finds its offset.

    The list is empty if the array can never be zero-copy, and the result is None if some peer has
    not mapped it yet.
    """
    region = regions.find(view.address, view.nbytes) if view.contiguous else None
    if region is None or any((view.address + offset) % abi.PACK_BYTES for offset in offsets):
        return []
    bases = regions.addresses(region, device_group.context_slot.index)
    start = view.address - region.memory.address
    return bases and [base + start + offset for base, offset in zip(bases, offsets, strict=True)]
