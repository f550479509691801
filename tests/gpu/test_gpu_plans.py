"""What can be checked of the GPU backends without a GPU."""

import ctypes
import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import ROOT
from support.dtypes import DTYPE_CODES
from support.services import require_program

from elastic_comm.config import CUDA_PROTOCOLS
from elastic_comm.core.calls import P2P, REDUCING, Collective, Signature
from elastic_comm.cuda.device import abi, window_abi
from elastic_comm.cuda.intranode.plans import (
    COPY_SLOT_BYTES,
    Fabric,
    Geometry,
    KernelProtocol,
    geometry_for,
    plan_for,
)

COLLECTIVES = [c for c in Collective if c not in P2P and c is not Collective.BARRIER]
SPLITTING = (Collective.REDUCE_SCATTER, Collective.SCATTER, Collective.ALL_TO_ALL)
JOINING = (Collective.ALL_GATHER, Collective.GATHER)


def test_python_and_the_kernels_lay_structures_out_alike(tmp_path):
    nvcc = require_program("nvcc", "install the CUDA toolkit")
    claims = [
        f"kRanksMax == {abi.RANKS_MAX} && kChannelsMax == {abi.CHANNELS_MAX}",
        f"kThreads == {abi.THREADS} && kSlotPacks == {abi.SLOT_PACKS}",
        f"kAxesMax == {abi.AXES_MAX} && kPackBytes == {abi.PACK_BYTES}",
        f"kLLChannelsMax == {abi.LL_CHANNELS_MAX}",
        f"kSignalChannels == {window_abi.SIGNAL_CHANNELS}",
        f"kLinesInFlight == {abi.LINES_IN_FLIGHT} && kRoundRanksMax == {abi.ROUND_RANKS_MAX}",
        f"kAllPhases == {abi.ALL_PHASES} && kNothingToStage == {abi.NOTHING_TO_STAGE}",
        f"sizeof(Scratch) == {abi.SCRATCH_BYTES}",
        f"kWindowRequests == {window_abi.WINDOW_REQUESTS}",
        f"offsetof(Scratch, staging) == {abi.STAGING_OFFSET} && kBulkPacks == {abi.BULK_PACKS}",
        f"offsetof(Staging, slots) == {abi.staging_bytes(0)}",
        f"offsetof(Inbox, lines) == {abi.inbox_bytes(0)} && sizeof(Inbox) <= 2 << 20",
        *(f"k{fault.name.title().replace('_', '')} == {fault.value}" for fault in abi.Fault),
    ]
    for structure in (vars(abi) | vars(window_abi)).values():
        if fields := getattr(structure, "_fields_", None):
            name = structure.__name__
            claims.append(f"sizeof({name}) == {ctypes.sizeof(structure)}")
            claims += [
                f"offsetof({name}, {field}) == {getattr(structure, field).offset}"
                for field, _ in fields
                if field != "_padding"
            ]
    source = tmp_path / "layout.cu"
    checks = "".join(f"static_assert({claim});\n" for claim in claims)
    source.write_text(f'#include "window_abi.cuh"\nusing namespace elastic;\n{checks}')
    command = [nvcc, "-arch=sm_90", "--ptx", "-I", ROOT / "kernels", source]
    subprocess.run(command, cwd=tmp_path, check=True)


def test_without_a_gpu_one_sentence_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = """
import sys
from elastic_comm.core.gpu_probe import require_gpu
try:
    require_gpu()
except ValueError as error:
    print(error)
assert "cupy" not in sys.modules
"""
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert said.count("\n") == 1
    assert any(cause in said for cause in ("pip install '.[cuda", "libcuda", "sees no GPU"))


def follow(plans, inputs, outputs, reducing):
    """Does with bytes what the kernels do with a plan, in one slot that each phase replaces."""
    size, channels, phases = len(plans), plans[0].channels, plans[0].phases
    is_ll = plans[0].protocol is KernelProtocol.LL
    cell_bytes = plans[0].plan.staged.cell_packs * (abi.WORD_BYTES if is_ll else abi.PACK_BYTES)

    def piece(array, part, round_index, channel):
        return array[part.offset :][: part.bytes][
            (round_index * channels + channel) * cell_bytes :
        ][:cell_bytes]

    def members(ranks):
        return [(ranks.first + k) % size for k in range(ranks.count)]

    for channel in range(channels):
        written = {}
        for phase in range(phases):
            readable, written = written, {}
            for rank, (plan, *_) in enumerate(plans):
                stride = 1 if is_ll else plan.cell_stride  # Each reader has its own LL lines.
                for target in members(plan.targets):
                    sent = piece(inputs[rank], plan.sent[target], phase, channel)
                    written[rank, target * stride] = sent.copy()
                if phase == 0:
                    continue
                cell, has_two_hops = rank * stride, plan.hops == 2
                own = piece(inputs[rank], plan.sent[rank], phase - 1, channel)
                result = piece(outputs[rank], plan.received[rank], phase - 1, channel)
                if len(own if has_two_hops else result) and (reducing or has_two_hops):
                    terms = range(size) if reducing else [plan.root]
                    share = sum(own if r == rank else readable[r, cell] for r in terms)
                    written[rank, "share"] = share
                    result[:] = share[: len(result)]
                for source in members(plan.sources) if phase >= plan.hops else ():
                    result = piece(outputs[rank], plan.received[source], phase - plan.hops, channel)
                    if len(result) and is_ll and source == rank:
                        result[:] = own
                    elif len(result):
                        result[:] = readable[source, "share" if has_two_hops else cell]


def expected_output(collective, inputs, lengths, root, rank):
    if collective in (Collective.REDUCE, Collective.GATHER) and rank != root:
        return np.empty(0, np.uint8)
    if collective in JOINING:
        return np.concatenate(inputs)
    if collective in SPLITTING:
        inputs = [array[sum(lengths[:rank]) :][: lengths[rank]] for array in inputs]
    if collective is Collective.ALL_TO_ALL:
        return np.concatenate(inputs)
    return sum(inputs) if collective in REDUCING else inputs[root]


@pytest.mark.parametrize("collective", COLLECTIVES, ids=lambda c: c.name.lower())
@settings(max_examples=40, deadline=None)
@given(data=st.data())
def test_plans_deliver_every_byte_within_their_slots(collective, data):
    size = data.draw(st.integers(1, abi.RANKS_MAX))
    root = data.draw(st.integers(0, size - 1))
    counts = st.integers(0, 40) | st.integers(0, 40_000)
    may_be_uneven = collective in (*SPLITTING, *JOINING) and collective is not Collective.ALL_TO_ALL
    uneven = may_be_uneven and data.draw(st.booleans())
    lengths = [data.draw(counts) for _ in range(size)] if uneven else [data.draw(counts)] * size
    limits = data.draw(st.integers(1, 5)), 512, data.draw(st.sampled_from([0, 1 << 63]))
    limits += (data.draw(st.sampled_from([-1, 1 << 63])),)
    signature = Signature(collective, DTYPE_CODES[np.dtype(np.uint8)], root=root)
    signature = signature._replace(elements=max(lengths))
    fabric = data.draw(st.sampled_from(Fabric))
    plans = [
        plan_for(
            Geometry(rank, size, *limits, fabric=fabric), signature, tuple(lengths) * uneven, False
        )
        for rank in range(size)
    ]
    assert len({(*p[1:], p.plan.staged.cell_packs, p.plan.cell_stride) for p in plans}) == 1
    plan, protocol, channels, threads, phases, _ = plans[0]
    assert channels <= limits[0] and phases >= 2 and abi.RANKS_MAX <= threads <= abi.THREADS
    if protocol is not KernelProtocol.LL:
        assert (size - 1) * plan.cell_stride + plan.staged.cell_packs <= limits[1]

    random = np.random.default_rng(0)
    inputs = [
        random.integers(0, 256, sum(lengths) if collective in SPLITTING else length, np.uint8)
        for length in lengths
    ]
    expected = [expected_output(collective, inputs, lengths, root, rank) for rank in range(size)]
    outputs = [~array for array in expected]
    follow(plans, inputs, outputs, collective in REDUCING)
    for found, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("forced", CUDA_PROTOCOLS)
@pytest.mark.parametrize("waits_in_stream", [False, True])
@pytest.mark.parametrize("fabric", Fabric)
def test_every_protocol_covers_the_message_within_its_scratch(forced, waits_in_stream, fabric):
    code = DTYPE_CODES[np.dtype(np.uint8)]
    lengths = (0, 1, 4097, 100_001, 70_000_001, (1 << 33) + 5)
    for collective, size, length in itertools.product(COLLECTIVES, (1, 2, 7, 16), lengths):
        geometry = geometry_for(0, size, 5, waits_in_stream, forced, fabric)
        plan, protocol, channels, _, phases, _ = plan_for(
            geometry, Signature(collective, code, elements=length), (), False
        )
        cell, longest = plan.staged.cell_packs, max(part.bytes for part in plan.sent)
        used = (size - 1) * plan.cell_stride + cell
        rounds, unit_bytes, capacity = phases - plan.hops, abi.PACK_BYTES, abi.SLOT_PACKS
        if protocol is KernelProtocol.LL:
            unit_bytes, used, capacity = abi.WORD_BYTES, cell, abi.THREADS
            assert rounds == 1
        elif protocol is KernelProtocol.COPY_ENGINE:
            capacity = COPY_SLOT_BYTES // abi.PACK_BYTES
        elif protocol is KernelProtocol.RING:
            rounds = phases // (plan.hops + 1)
            used *= 4 if collective in REDUCING else 1  # Bytes travel as 32-bit sums.
        else:
            used += cell * (plan.hops == 2)  # The spare cell for results.
            direct = (plan.direct.phases - plan.hops) * channels * plan.direct.cell_packs
            assert direct * unit_bytes >= longest
        assert used <= capacity and rounds * channels * cell * unit_bytes >= longest
