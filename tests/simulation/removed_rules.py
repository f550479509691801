"""Each rule, as the edits that take it out of the real code for the length of a test."""

import contextlib
import inspect
import textwrap
from unittest import mock

from elastic_comm.backend.generation import Generation
from elastic_comm.controller.machine import outcomes, restoration
from elastic_comm.controller.machine.job import Job
from elastic_comm.controller.machine.lost_holders import LostHolders
from elastic_comm.controller.machine.members import Members
from elastic_comm.controller.machine.presence import Presence
from elastic_comm.controller.machine.proposer import Proposer
from elastic_comm.controller.machine.restoration import Restoration
from elastic_comm.controller.machine.run import Run
from elastic_comm.controller.machine.tally import Tally
from elastic_comm.controller.rpc.service import Service
from elastic_comm.controller.store.etcd import EtcdStore
from elastic_comm.launcher.restarts import Restarts
from elastic_comm.membership.lifecycle import Lifecycle
from elastic_comm.membership.session import Session
from elastic_comm.runtime.agent import Agent
from elastic_comm.runtime.voting import Voting
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.slot_writer import SlotWriter
from elastic_comm.training import attempt, comparison, retry, synchroniser
from elastic_comm.training.loop import Loop
from elastic_comm.training.loop_state import LoopState
from elastic_comm.training.regrouping import Regrouper
from elastic_comm.training.synchroniser import Synchroniser


class Removal:
    """An edit is a class or module, one of its functions, a piece of that, and what replaces it.

    `breaks` names the checks that may be the first to notice. `focus` narrows the plan, where the
    whole mix of faults would take more seeds than a quick test has time for.
    """

    def __init__(self, breaks, *edits, **focus):
        self.breaks, self.edits, self.focus = breaks.split(), edits, focus


_TWO_LEADERS = {"kinds": ("two_leaders_overlap",), "controllers": 2, "heartbeat_timeout": 1.0}
_JOINS = {"kinds": ("a_worker_joins",), "max_size": None, "uses_steps": True}
_BROKEN_VOTES = {"kinds": ("a_link_is_reset",), "points": ("vote",), "size": 4}
_LONG = {"loops": (12,), "step_seconds": 0.3, "min_size": 1, "runs_twice": False}
_STALE_FIRST = _LONG | {"kinds": ("a_removed_worker_returns_first",), "size": 3, "faults": 1}
_CUT_OFF = _LONG | {"kinds": ("all_holders_are_cut_off_for_long",), "size": 2, "faults": 1}
TWO_LINES = _STALE_FIRST | {"size": 2, "joiners": 0, "loops": (40,), "heartbeat_timeout": 0.5}

_STEPS = {"uses_steps": True, "runs_twice": False, "min_size": 1, "step_seconds": 0.15}
_CALM = _STEPS | {"bad_writes": 0, "damage": 0, "fails_afterwards": 0}
_RETRIES = _STEPS | {
    "retries_after_loops": True,
    "loops": (1, 1, 1),
    "points": ("retry",),
    "faults": 6,
}
_STOPS = _CALM | {"stops_after_commits": 0.3, "loops": (4, 4, 4), "size": 3}
_RESTARTS = _CALM | {"has_hosts": True, "kinds": ("all_workers_are_killed",), "faults": 1}
_HAND_OVER = _CALM | {"kinds": ("all_holders_exit_while_a_spare_waits",), "size": 1, "max_size": 1}
_NEWCOMERS = _CALM | {"faults": 0, "joiners": 2, "odd_joiners": 1, "max_size": None, "loops": (8,)}

REMOVALS = {
    "a record changes only by compare-and-swap": Removal(
        "record identity",
        (EtcdStore, "_transact", "if key else []", "if False else []"),
        bad_writes=0.4,
    ),
    "a deposed leader is fenced": Removal(
        "record",
        (EtcdStore, "_transact", "conditions.append(standing)", "pass"),
        **_TWO_LEADERS,
    ),
    "a deposed leader declares no run dead": Removal(
        "finish",
        (Service, "Attach", "await self._leadership.confirm()", "pass"),
        (Job, "attach", "self._restoration.hear(report, self.stored, now)", "pass"),
        (Job, "_place", "self._restoration.await_run(run_id, now)", "pass"),
        **_TWO_LEADERS,
        runs_twice=True,
        loops=(2,),
        step_seconds=0.2,
    ),
    "a report of another generation does not count": Removal(
        "verdict holders",
        (Members, "hear", "report.generation == self.generation", "True"),
        kinds=("a_worker_is_killed", "a_worker_revokes", "a_stream_is_reset"),
        points=("write",),
        faults=8,
        size=4,
    ),
    "a view of an older generation is ignored": Removal(
        "identity",
        (Lifecycle, "on_view", "record.generation < self.generation", "False"),
        (Job, "attach", "self._restoration.hear(report, self.stored, now)", "pass"),
        (Job, "knows_as_much", " and not is_ahead(report, self.stored)", ""),
        **_TWO_LEADERS,
        loops=(8,),
        step_seconds=0.2,
    ),
    "a worker that names a past run is kept out of the next": Removal(
        "identity finish progress",
        (Job, "_place", "report.run_id or self._run_listing(worker.id)", "''"),
        runs_twice=True,
    ),
    "a controller that was away removes nobody for that": Removal(
        "innocence autonomy",
        (Presence, "next_silent", "self._excused and missed", "self._excused"),
        (Presence, "next_silent", "max(deadline, self._released_by)", "0"),
        kinds=("the_leader_is_killed",),
    ),
    "a rank votes only once its work has succeeded": Removal(
        "commit",
        (Loop, "vote", "self._worker.dispatcher.drain(group)", "pass"),
    ),
    "a rank commits only once it knows that all voted": Removal(
        "commit transfer calls loop",
        (Voting, "commit", "return self.verdict()", "return self.verdict() or 0"),
        kinds=("a_worker_revokes",),
        overlaps=False,
    ),
    "a vote carries everybody's flags": Removal(
        "commit",
        (Lifecycle, "seen_by_all", "Vote(vote.number, flags, vote.position)", "vote"),
        agrees_between_loops=True,
        joiners=0,
        faults=0,
    ),
    "a fault freezes the vote": Removal(
        "verdict",
        (Lifecycle, "cast_on_links", "if self.frozen:", "if False:"),
        (Lifecycle, "seen_by_all", "not self.frozen and", ""),
        (Agent, "_act", "self.generation.revoke(_engine.FaultKind.TOLD)", "pass"),
        kinds=("an_operator_evicts", "workers_are_cut_from_the_controllers"),
        uses_steps=True,
    ),
    "a generation needs every survivor's report": Removal(
        "verdict",
        (Tally, "all_intend", "== len(self.survivors)", ">= min(1, len(self.survivors))"),
    ),
    "a vote that some survivor lacks has failed": Removal(
        "verdict commit",
        (Tally, "passed", "min(self._casts", "max(self._casts"),
        **_BROKEN_VOTES,
    ),
    "a vote that all survivors cast has passed": Removal(
        "verdict commit",
        (Tally, "passed", "if everybody_cast", "if everybody_cast and not self.any_intent"),
        kinds=("a_worker_is_killed",),
        points=("commit",),
        uses_steps=True,
        faults=3,
        size=4,
    ),
    "a half-filled member holds nothing": Removal(
        "holders",
        (synchroniser, "receive", "before_writing()\n", "pass\n"),
    ),
    "a removed member holds nothing": Removal(
        "holders",
        (
            Lifecycle,
            "rejoin",
            "self.exit_reason, self.holder = None, False",
            "self.exit_reason = None",
        ),
        kinds=("a_worker_freezes",),
    ),
    "a generation needs a holder": Removal(
        "holders",
        (Proposer, "_state_is_lost", "if self._group.holders:", "if self._group.members:"),
        **_JOINS | {"kinds": ("all_holders_are_killed",)},
        points=("transfer",),
    ),
    "below min_size the job waits": Removal(
        "holders",
        (Regrouper, "_change_needed", "generation.size < generation.min_size", "False"),
        kinds=("a_worker_is_killed",),
        size=3,
        min_size=3,
        max_size=None,
    ),
    "only a holder donates": Removal(
        "transfer commit holders calls",
        (synchroniser, "_choose_donor", "if row.holder]", "if not row.holder] or [0]"),
        **_JOINS,
    ),
    "a transfer names its step": Removal(
        "transfer",
        (Synchroniser, "run", "Outcome.SETTLED, target", "Outcome.SETTLED, position"),
        **_JOINS,
        loops=(10,),
    ),
    "a transfer is checked by hash": Removal(
        "holders",
        (synchroniser, "receive", "!= checksums.total:", "is None:"),
        damage=0.5,
    ),
    "finishing is recorded": Removal(
        "finish",
        (Lifecycle, "_goodbye_for", "pb.Departure.FINISHED", "pb.Departure.LEFT"),
    ),
    "a failure before closing spoils the finish": Removal(
        "finish",
        (outcomes, "natural_end", "if failure else", "if False else"),
        fails_afterwards=0.3,
    ),
    "the finish waits for exits": Removal(
        "finish",
        (outcomes.Exits, "_await_finishers", "member.supervised and", "False and"),
        fails_afterwards=0.3,
        has_launcher=True,
    ),
    "a joiner is released when the job finishes": Removal(
        "finish",
        (
            Regrouper,
            "regroup",
            "except Evicted:",
            "except SystemExit: return\n        except Evicted:",
        ),
    ),
    "a member that is being filled asks for no generation by itself": Removal(
        "holders",
        (Lifecycle, "on_fault", " and self.holder", ""),
        **_JOINS | {"kinds": ("all_holders_are_killed",)},
        points=("transfer",),
        size=1,
        min_size=1,
    ),
    "a member that never makes its links is missed": Removal(
        "progress",
        (Members, "_misses_the_absent", "or any(", "or False and any("),
        kinds=("a_worker_and_the_leader_are_killed",),
        points=("adoption",),
        size=2,
        has_launcher=False,
        loops=(1,),
    ),
    "a worker's port stays open until its goodbye is stored": Removal(
        "innocence",
        (Agent, "_shut_down", "self.links.switch_to(None)", "await self.links.close()"),
        kinds=("the_leader_is_killed", "the_leader_is_partitioned"),
        size=2,
        min_size=1,
        max_size=2,
        joiners=2,
        loops=(3,),
    ),
    "a forgetful controller takes the record from a member": Removal(
        "finish",
        (restoration, "_replaces", "return True", "return False"),
        kinds=("the_store_is_wiped", "a_worker_is_killed"),
    ),
    "a later generation replaces one from a backup": Removal(
        "memory progress",
        (restoration, "_replaces", "(held.term, held.generation) >", "False and () >"),
        **_LONG,
        kinds=("the_store_is_rolled_back", "a_worker_revokes"),
    ),
    "a later run replaces one from a backup": Removal(
        "memory finish",
        (restoration, "_replaces", "held.term > stored.term", "False"),
        kinds=("the_store_is_rolled_back", "all_holders_are_killed"),
        runs_twice=True,
        size=2,
        faults=3,
    ),
    "departures that the store has lost come back": Removal(
        "memory",
        (restoration, "is_ahead", "return held.checksum !=", "return False and 0 !="),
        kinds=("a_departure_is_rolled_back",),
        uses_steps=False,
        step_seconds=0.3,
        faults=1,
        size=3,
    ),
    "nothing is decided before the members can be back": Removal(
        "memory",
        (Restoration, "lets_decide", "run.most_are_back or", "True or"),
        **_LONG,
        kinds=("the_store_is_wiped", "a_worker_joins"),
        size=1,
        faults=8,
    ),
    "a replacement waits for the members to bring its run": Removal(
        "finish",
        (Job, "_place", "self._restoration.await_run(run_id, now)", "pass"),
        **_LONG,
        kinds=("the_store_is_wiped", "a_worker_joins"),
        faults=8,
    ),
    "a restored record's missing members get more time": Removal(
        "memory",
        (Presence, "was_restored", "at + self._missing_timeout", "None"),
        **_STALE_FIRST,
    ),
    "a later term counts for more than a later generation": Removal(
        "memory",
        (restoration, "_replaces", "(held.term, held.gen", "(stored.term, held.gen"),
        **TWO_LINES,
    ),
    "a member of a generation that was given up is removed": Removal(
        "memory progress",
        (Session, "_hear", "self._client.end(End.REMOVED, detail)", "pass"),
        **TWO_LINES,
    ),
    "holders that have vanished are given up": Removal(
        "progress",
        (LostHolders, "hear", "self._silent.add(sighting.member)", "pass"),
        kinds=("a_host_vanishes",),
        size=1,
        joiners=2,
    ),
    "a holder whose port answers is not given up": Removal(
        "holders",
        (LostHolders, "hear", "sighting.kind == pb.Sighting.LISTENS", "False"),
        **_CUT_OFF,
    ),
    "a retry ends with a vote": Removal(
        "retry calls progress",
        (
            retry,
            "_attempts",
            "voting.commit(group, Flag.ENTERED * entered, lifecycle.position)",
            "0",
        ),
        **_RETRIES,
        kinds=("a_link_is_reset", "a_worker_revokes"),
        size=4,
    ),
    "a retry recovers by itself": Removal(
        "progress innocence",
        (retry, "_sound_group", "worker.voting.recover_by_itself(group.generation)", "pass"),
        **_RETRIES,
        kinds=("a_link_is_reset", "a_worker_revokes"),
        size=4,
    ),
    "a new generation hears of a stop": Removal(
        "calls stop",
        (Synchroniser, "_note", "any(row.halting for row in rows)", "self.halting"),
        **_STOPS,
    ),
    "a leaver stays to tell of its stop": Removal(
        "stop",
        (Regrouper, "regroup", " and not state.synchroniser.halting", ""),
        **_STOPS,
        kinds=("a_worker_leaves",),
    ),
    "a stop withdraws the snapshot that follows it": Removal(
        "stop",
        (LoopState, "stop_before_step", "self._worker.snapshots.withdraw(self.position)", "pass"),
        **_STOPS,
        has_hosts=True,
        copy_seconds=1e-5,
    ),
    "a loop ends with a vote": Removal(
        "loop calls",
        (Loop, "_close", "self._vote_between_steps(group, 0)", "True"),
        **_STEPS,
        loops=(1, 1, 1, 1),
        kinds=("a_link_is_reset", "a_worker_revokes"),
        points=("commit",),
        size=4,
    ),
    "a change that is due outlasts its loop": Removal(
        "progress",
        (
            Loop,
            "_begin",
            "worker.loops_begun += 1",
            "worker.loops_begun += 1; worker.group and setattr(worker.group.generation, "
            "'change_is_due', False)",
        ),
        **_CALM | _JOINS,
        loops=(1,) * 8,
    ),
    "a caught error in an update is made up for": Removal(
        "transfer loop commit calls",
        (Worker, "note_caught_errors", "self.group.generation.has_raised", "False"),
        **_STEPS,
        bare_call="caught",
        kinds=("a_link_is_reset", "a_worker_revokes"),
        points=("update",),
        slow_updates=True,
        size=4,
    ),
    "a slot's header is cleared before its payload is written": Removal(
        "snapshot",
        (SlotWriter, "begin", "slot.clear()", "pass"),
        **_RESTARTS,
        points=("snapshot",),
        copy_seconds=1e-5,
        loops=(12,),
    ),
    "snapshots go into two slots in turn": Removal(
        "snapshot",
        (SlotWriter, "_target", "if slot not in spared), key=_age", "), key=lambda _: 0"),
        **_RESTARTS,
    ),
    "a stripe of the newest whole snapshot is never overwritten": Removal(
        "snapshot",
        (SlotWriter, "_target", "header.stripes > 1", "False"),
        **_RESTARTS | {"kinds": ("a_worker_is_killed",), "faults": 4},
        points=("snapshot",),
        has_stripes=True,
        copy_seconds=1e-5,
        loops=(12,),
        hosts=(2,),
        size=2,
    ),
    "a restart resumes a snapshot at the start of a loop": Removal(
        "restart",
        (Synchroniser, "run", "offer >= target", "offer > target"),
        **_RESTARTS,
        loops=(1,) * 8,
    ),
    "an initial member without the newest snapshot holds nothing": Removal(
        "holders",
        (Synchroniser, "run", "self._worker.set_holder(own.offer == offer)", "pass"),
        **_RESTARTS,
        points=("snapshot",),
        loops=(1,) * 8,
        hosts=(1, 1),
        size=2,
    ),
    "a restart goes ahead without a host that is gone": Removal(
        "progress",
        (Proposer, "_has_gathered", "restarted and len(initial_members) >= spec.min_size", "False"),
        **_RESTARTS | {"kinds": ("all_are_killed_and_a_host_is_gone",)},
        size=3,
        joiners=0,
    ),
    "a run that has lost its state starts again": Removal(
        "restart",
        (Restarts, "is_wanted", "return not refusal", "return False"),
        **_RESTARTS,
    ),
    "an update may be half done until the loop goes on": Removal(
        "holders commit",
        (Loop, "vote", "= None, not combined & _DEFER", "= position, not combined & _DEFER"),
        **_HAND_OVER,
    ),
    "the controller keeps the last holder for a spare": Removal(
        "hand-over",
        (Run, "_must_hand_over", "bool(others)", "False"),
        **_HAND_OVER,
    ),
    "a hand-over has room beyond max_size": Removal(
        "hand-over",
        (Proposer, "_room", " + self._hands_over", ""),
        **_HAND_OVER,
    ),
    "a state keeps its position through a fault after its transfer": Removal(
        "calls commit transfer",
        (LoopState, "synchronise", "self._stand_at(filled_at)", "pass"),
        **_HAND_OVER | {"max_size": 3, "size": 3, "faults": 8},
    ),
    "a job stops after two workers have failed in one step": Removal(
        "innocence",
        (attempt, "_earlier_failures", "and each.progress.step_failed", "and False"),
        **_CALM,
        bad_step=(0, 0),
        size=4,
    ),
    "a joiner's failure counts where no older member is left": Removal(
        "innocence",
        (attempt.Attempt, "_fail", " and generation.rank in generation.newcomers", ""),
        **_HAND_OVER | {"kinds": ("a_worker_joins",), "joiners": 2, "faults": 4},
        bad_step=(0, 3),
        loops=(4,),
    ),
    "a newcomer answers for a mismatch": Removal(
        "newcomer",
        (Generation, "outlasts_mismatch", "bool(self.newcomers)", "False"),
        **_NEWCOMERS,
    ),
    "a joiner stays new until it has made a step": Removal(
        "newcomer",
        (LoopState, "compare", "group is self.stepped_in and ", ""),
        **_NEWCOMERS | {"loops": (3,) * 6, "stops_after_commits": 0.5},
        size=2,
    ),
    "a newcomer answers for a state that differs": Removal(
        "newcomer",
        (comparison, "_newcomers_that_differ", "sorted(newcomers)", "()"),
        **_NEWCOMERS,
        size=1,
    ),
}


@contextlib.contextmanager
def removed(rule):
    sources = {}
    for owner, name, old, new in REMOVALS[rule].edits:
        source = sources.get((owner, name)) or textwrap.dedent(
            inspect.getsource(_code(owner, name))
        )
        assert source.count(old) == 1, f"{name} has changed, so {rule!r} needs another edit"
        sources[owner, name] = source.replace(old, new)
    with contextlib.ExitStack() as stack:
        for (owner, name), source in sources.items():
            made = {}
            exec(source, _code(owner, name).__globals__, made)
            stack.enter_context(mock.patch.object(owner, name, made[name]))
        yield


def _code(owner, name):
    found = vars(owner)[name]
    return found.fget if isinstance(found, property) else found
