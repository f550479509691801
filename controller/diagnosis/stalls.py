"""Says who has not entered which call, from what each member last said. It is a pure function."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from elastic_comm.controller.machine.checks import one_line
from elastic_comm.proto import telemetry_pb2 as tpb

STALLS_MAX = 4
NAMES_MAX = 4
RANKS_LISTED_MAX = 64


def find_stalls(
    waiting: Mapping[int, tpb.Waiting],
    entered: Mapping[int, Mapping[int, int]],
    ranks: Sequence[int],
    name: Callable[[int], str],
) -> list[tpb.Stall]:
    """Both mappings are by rank. Stalls whose cause is no other stall come first."""
    calls: dict[object, list[int]] = defaultdict(list)
    for rank, call in waiting.items():
        calls[call.lane, call.number if call.collective else 0, *call.ranks].append(rank)
    present, stalls, explained = set(ranks), [], set()
    for waiters in sorted(calls.values(), key=lambda ranks: waiting[ranks[0]].number):
        call = max((waiting[rank] for rank in waiters), key=lambda each: each.seconds)
        needed = [rank for rank in call.ranks if rank in present] if call.ranks else ranks
        if call.collective:
            if (group := (call.lane, *call.ranks)) in explained:
                continue  # A later call, behind the one that is stuck.
            explained.add(group)
            missing = [r for r in needed if _is_behind(entered.get(r, {}), call)]
            if not missing and any(rank not in waiting for rank in needed):
                continue  # It is ending, and not every sample says so yet.
        else:
            missing = list(needed)
        stalls.append(
            tpb.Stall(
                call=one_line(call.call),
                number=call.number,
                seconds=call.seconds,
                waiting=len(waiters),
                missing=missing[:RANKS_LISTED_MAX],
                culprits=[rank for rank in missing if rank not in waiting][:RANKS_LISTED_MAX],
                detail=_describe(call, waiters, missing, name),
            )
        )
    return sorted(stalls, key=lambda stall: (not stall.culprits, -stall.seconds))[:STALLS_MAX]


def _is_behind(entered: Mapping[int, int], call: tpb.Waiting) -> bool:
    return (entered.get(call.lane, 0) - call.number) % 2**32 >= 2**31  # The numbers wrap.


def _describe(
    call: tpb.Waiting, waiters: list[int], missing: list[int], name: Callable[[int], str]
) -> str:
    what = one_line(call.call)
    if not call.collective:
        verb = "waits" if len(waiters) == 1 else "wait"
        return f"{_names(waiters, name)} {verb} for {_names(missing, name)} in {what}"
    if not missing:
        return f"every rank has entered {what} (call {call.number}), but it does not end"
    verb = "has" if len(missing) == 1 else "have"
    return f"{_names(missing, name)} {verb} not entered {what} (call {call.number})"


def _names(ranks: list[int], name: Callable[[int], str]) -> str:
    more = f" and {len(ranks) - NAMES_MAX} more" if len(ranks) > NAMES_MAX else ""
    return ", ".join(name(rank) for rank in sorted(ranks)[:NAMES_MAX]) + more
