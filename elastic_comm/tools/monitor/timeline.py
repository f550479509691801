"""Turns a dump into a report, and a timeline in the Trace Event format, which Perfetto opens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Any

from elastic_comm.core.call_record import LANE_KINDS, Entry, Kind, State, decode
from elastic_comm.core.calls import Collective
from elastic_comm.proto import telemetry_pb2 as tpb

NAMES_MAX = 6
# No rank ends these before all have entered, so all end them at about the same moment.
_MEETINGS = (Collective.ALL_REDUCE, Collective.BARRIER, Collective.ALL_GATHER)

Event = dict[str, Any]


def timeline(job: str, dump: tpb.DumpReply) -> dict[str, Any]:
    """One process for each worker. Its stacks are at the end of its track of steps."""
    members = [member for member in dump.members if member.HasField("trace")]
    records = [decode(member.trace.entries) for member in members]
    offsets = _offsets(members, records)
    origin = min(
        (
            offset + (entries[0].began if entries else member.trace.clock_nanoseconds)
            for member, entries, offset in zip(members, records, offsets, strict=True)
        ),
        default=0,
    )
    events = []
    for index, member in enumerate(members):
        for event in _events(member, records[index], offsets[index] - origin):
            events.append(event | {"pid": index + 1})
        events.append(
            {
                "ph": "M",
                "name": "process_sort_index",
                "pid": index + 1,
                "args": {"sort_index": index},
            }
        )
    return {
        "traceEvents": events,
        "displayTimeUnit": "ms",
        "otherData": {
            "job": job,
            "stalls": [stall.detail for stall in dump.health.stalls],
            "silent": [_name(member) for member in dump.members if not member.HasField("trace")],
        },
    }


def _offsets(members: Sequence[tpb.MemberTrace], records: list[list[Entry]]) -> list[int]:
    """What to add to each clock. Calls that ranks ended together say so; else, when traces came."""
    known: dict[tuple[int, int], int] = {}
    offsets = []
    for member, entries in zip(members, records, strict=True):
        ends = {
            (entry.generation, entry.number): entry.ended
            for entry in entries
            if (entry.kind, entry.state, entry.lane) == (Kind.ON_HOST, State.DONE, 0)
            and entry.collective in _MEETINGS
        }
        gaps = [known[call] - end for call, end in ends.items() if call in known]
        rough = round(member.received_at * 1e9) - member.trace.clock_nanoseconds
        offsets.append(median_low(gaps) if gaps else rough)
        for call, end in ends.items():
            known.setdefault(call, end + offsets[-1])
    return offsets


def _events(member: tpb.MemberTrace, entries: list[Entry], offset: int) -> Iterator[Event]:
    now = member.trace.clock_nanoseconds
    yield {"ph": "M", "name": "process_name", "args": {"name": _name(member)}}
    free_at: list[int] = []  # Slices on one track must not overlap.
    for entry in entries:
        ended = max(now if entry.state == State.PENDING else entry.ended, entry.began)
        track = 0
        if entry.kind != Kind.STEP:
            track = next((i for i, at in enumerate(free_at) if at <= entry.began), len(free_at))
            free_at[track : track + 1] = [ended]
            track += 1
        yield {
            "ph": "X",
            "name": f"{entry}{_ending(entry)}",
            "cat": "step" if entry.kind == Kind.STEP else "call",
            "tid": track,
            "ts": (entry.began + offset) / 1e3,
            "dur": (ended - entry.began) / 1e3,
            "args": _details(entry),
        }
    for track in range(len(free_at) + 1):
        name = "calls" if track else "steps"
        yield {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}
    stacks = {"stacks": member.trace.stacks, "holds_gil": member.holds_gil, "member": member.member}
    yield {
        "ph": "i",
        "s": "t",
        "name": "stacks",
        "tid": 0,
        "ts": (now + offset) / 1e3,
        "args": stacks,
    }


def _ending(entry: Entry) -> str:
    if entry.state == State.FAILED:
        return " (discarded)" if entry.kind == Kind.STEP else " (failed)"
    return " (in flight)" if entry.state == State.PENDING else ""


def _details(entry: Entry) -> dict[str, float]:
    details: dict[str, float] = {"generation": entry.generation}
    if entry.kind != Kind.STEP:
        details |= {"group": entry.lane // LANE_KINDS, "number": entry.number}
        details |= {"size": entry.group_size} if entry.peer < 0 else {"peer": entry.peer}
    if entry.kind == Kind.ON_DEVICE:
        details["device_microseconds"] = entry.device_nanoseconds / 1e3
    return details


def report(dump: tpb.DumpReply) -> Iterator[str]:
    """Workers that stand in the same place are shown together, and the odd ones out first."""
    for stall in dump.health.stalls:
        yield f"stalled for {stall.seconds:.0f} s: {stall.detail}"
        yield ""
    groups = defaultdict(list)
    for member in dump.members:
        groups[_doing(member), member.trace.stacks].append(member)
    culprits = {rank for stall in dump.health.stalls for rank in stall.culprits}
    for (doing, stacks), members in sorted(
        groups.items(), key=lambda group: (group[1][0].rank not in culprits, len(group[1]))
    ):
        more = f" and {len(members) - NAMES_MAX} more" if len(members) > NAMES_MAX else ""
        yield f"{', '.join(map(_name, members[:NAMES_MAX]))}{more}: {doing}"
        for line in filter(None, stacks.split("\n")):
            yield "  " + "".join(each if each.isprintable() else "?" for each in line)
        yield ""


def _doing(member: tpb.MemberTrace) -> str:
    if not member.HasField("trace"):
        return "no answer; it is frozen or cut off, or holds the GIL and its port cannot be reached"
    calls = [entry for entry in decode(member.trace.entries) if entry.kind != Kind.STEP]
    pending = next((call for call in calls if call.state == State.PENDING), None)
    if call := pending or (calls[-1] if calls else None):
        peer = f" with rank {call.peer}" if call.peer >= 0 else ""
        doing = f"{'in' if pending else 'after'} {call}{peer} (call {call.number})"
    else:
        doing = "before its first call"
    return doing + ", and holds the GIL" * member.holds_gil


def _name(member: tpb.MemberTrace) -> str:
    who = f"rank {member.rank}" if member.HasField("rank") else f"joiner {member.member}"
    return f"{who} on {member.host}"
