"""What must hold whatever happens. It judges by what truly happened, not by what was reported."""

import math
from collections import defaultdict

import elastic_comm as ec
from elastic_comm.membership.lifecycle import End
from elastic_comm.proto import control_pb2 as pb
from simulation.history import History
from simulation.memory import Memory
from simulation.programs import Bug
from simulation.scheduler import DEAD

RULES = {
    "record": "A job has one line of records, each written by the leader upon the last.",
    "memory": "A store that loses records costs only workers that cannot reach the controller.",
    "identity": "A member is one life of a worker in one run, and never goes back to the past.",
    "autonomy": "Joins, leaves and faults of the control plane cost no step.",
    "commit": "A step commits only if the work of all who go on has succeeded, and does so once.",
    "verdict": "A new generation follows every survivor's report, and keeps each vote that passed.",
    "holders": "Only a whole state counts as held, and a run lasts exactly as long as one is.",
    "transfer": "All members begin a step at the same place, with the same state.",
    "retry": "A retry returns on all survivors or on none, and with one value.",
    "stop": "Nothing commits after a stop that was told, and no restart misses it.",
    "loop": "A loop ends in one group, all of whose members have its last state.",
    "snapshot": "A host that has a whole snapshot always keeps one, and offers no other kind.",
    "restart": "A run that has lost its state starts again, from its members' newest snapshot.",
    "hand-over": "The state is not lost while a holder exits with all of it and a spare waits.",
    "newcomer": "No member ends because a newcomer differs.",
    "finish": "A worker ends well only with a trained state, and is told truly how its run ended.",
    "innocence": "No worker is removed for the faults of others.",
    "calls": "Workers that run the same program make the same calls, and nothing crashes.",
    "progress": "Once the faults stop, every worker comes to its end.",
}
_FOR_A_FAULT = (pb.Departure.DIED, pb.Departure.SILENT, pb.Departure.STALLED)


def _leaves(trainer):
    return trainer.worker is not None and trainer.worker.voting.leaving


def _ended_unanswered(trainer):
    """By its own wish and before any view, so it knows of no controller to say goodbye to."""
    return trainer.lifecycle.owes_goodbye and not trainer.worker.agent.session.has_spoken


class Run:
    """The truth about one run."""

    def __init__(self):
        self.record = None  # The latest that was stored.
        self.members = {}  # By generation.
        self.departed = {}  # With their reasons.
        self.departed_in = {}
        self.verdicts = {}  # By generation: the last vote that counts in it.
        self.passed = defaultdict(int)  # By generation: the last vote that anybody saw pass.
        self.casts, self.seen = defaultdict(int), defaultdict(int)  # By generation and member.
        self.held = set()  # Generations, with members that held the state in them.
        self.asked = set()  # Generations, with members that asked for the next.
        self.worked = defaultdict(set)  # By result: who has it, and did not object.
        self.line = []  # Its updates.
        # The generation from which it may go on from a snapshot, and that from which it has.
        self.resumes_in, self.resumed_in = math.inf, 0
        self.called = defaultdict(set)  # By the update from a bare call: who has made it.
        self.stoppers = {}  # By member: its worker, and the step after which it stopped.
        self.loop_ends = {}
        self.overlooked = defaultdict(set)  # By generation: the steps at which joiners waited.
        self.has_trained = False  # All have closed, though one may yet fail.
        self.answers = defaultdict(dict)  # By vote and member.
        self.completed = set()  # The workers that reached the end of their program.


class Rules:
    def __init__(self, world):
        self._world = world
        self.record = None
        self.runs = defaultdict(Run)
        self.memory = Memory(world, self)
        self.history = History(world, self)

    def require(self, condition, rule, problem):
        if not condition:
            self._world.fail(rule, problem)

    def _trainer(self, member):
        return self._world.trainers[member.launch_id]

    # After each event of a worker

    def watcher(self, trainer):
        lifecycle, last = trainer.lifecycle, None

        def look():
            nonlocal last
            if lifecycle.pending_exit and not trainer.has_asked_to_exit and _leaves(trainer):
                self._world.survival.parts(trainer)
            now = (
                lifecycle.generation,
                lifecycle.decided.number,
                lifecycle.cast.number,
                lifecycle.intent,
                lifecycle.holder and trainer.intended_state,
            )
            if now != last:
                self._changed(trainer, last, *now)
                last = now

        return look

    def _changed(self, trainer, last, generation, decided, cast, intent, state):
        lifecycle = trainer.lifecycle
        if not generation:
            self.require(not state, "holders", f"{trainer} claims a state, but is no member")
            if last and last[0]:
                self._world.count("a removed worker rejoins")
            trainer.adopted, trainer.has_trained = None, False
            return
        run, member = self.runs[lifecycle.run_id], lifecycle.member.id
        if not last or last[0] != generation:
            problem = f"{trainer} went on from a generation that was given up"
            self.require(not self.memory.has_given_up(trainer), "memory", problem)
            trainer.adopted = (lifecycle.run_id, lifecycle.view.record.term, generation)
            if not self.memory.has_given_up(trainer):
                self._adopted(trainer, run, generation, last[0] if last else 0)
        if self.memory.has_given_up(trainer):
            return self.memory.goes_on_unaware(trainer)
        run.passed[generation] = max(run.passed[generation], decided)
        run.seen[generation, member] = decided
        run.casts[generation, member] = max(run.casts[generation, member], cast)
        if state:
            run.held.add((generation, member))
            trainer.has_proved |= not lifecycle.on_probation
            trainer.lines_held.add(self.history.lines.get(trainer.training_state))
        if intent:
            run.asked.add((generation, member))
        if decided > run.verdicts.get(generation, decided) and not self.memory.is_in_the_past(
            member
        ):
            self._world.fail("verdict", f"{trainer} saw vote {decided} pass against the verdict")
        if state and state not in self.history.lines:
            self._world.fail("holders", f"{trainer} claims to hold the state, but has {state}")

    def _adopted(self, trainer, run, generation, before):
        adopted = trainer.worker.agent.generation
        self._world.note(trainer, f"adopts generation {generation}")
        problem = f"{trainer} adopted a generation {generation} that is not the stored one"
        self.require(run.members.get(generation) == adopted.member_ids, "record", problem)
        problem = f"{trainer} went from generation {before} to {generation}"
        self.require(before in (0, generation - 1), "identity", problem)
        problem = f"{trainer} was meant for another run"
        self.require(trainer.config.run_id in (None, adopted.run_id), "identity", problem)
        self._world.faults.passing("adoption", trainer)

    # After each write to the store

    def store_went_back(self, record):
        self.memory.went_back(record)

    def stored(self, new):
        if not self.memory.stored(new):
            return
        old, self.record, run = self.record, new, self.runs[new.run_id]
        if old is None or old.run_id != new.run_id:
            self.require(run.record is None, "identity", "a past run is back")
            self.require(old is None or old.outcome, "record", "a run replaced a running one")
            self.require(new.generation == 1 or new.outcome, "record", "a run began in its middle")
            if old is not None:
                self._world.count("a job's name is used again")
        else:
            self._follows(old, new, run)
        for departure in new.departures:
            if departure.member.id not in run.departed:
                self.departed(run, departure)
        ids = tuple(member.id for member in new.members)
        self.require(run.members.setdefault(new.generation, ids) == ids, "record", "members moved")
        limit = (new.spec.max_size or len(ids)) + new.hand_over
        self.require(len(ids) <= limit, "record", "above max_size")
        if run.record and new.generation > old.generation:
            self._new_generation(old, new, run)
        elif run.record is None and new.generation:
            self._world.survival.run_began(new, run)
        run.record = new
        run.has_trained |= new.outcome in (pb.FINISHING, pb.FINISHED)
        if new.outcome:
            self._run_ended(new, run)

    def _follows(self, old, new, run):
        require = self.require
        is_settled = old.outcome == pb.FINISHING and new.outcome in (pb.FINISHED, pb.ENDED)
        require(not old.outcome or is_settled, "record", "a run that was over has changed")
        require(new.generation - old.generation in (0, 1), "record", "a generation is out of turn")
        require(new.decided.number >= old.decided.number, "record", "a verdict was taken back")
        if new.decided.number == old.decided.number:
            require(new.decided == old.decided, "record", "a verdict has changed")
        else:
            require(new.decided_in == old.generation, "record", "a verdict has the wrong date")
        listed = {departure.member.id for departure in new.departures}
        dropped = (run.departed.keys() & set(run.members[old.generation])) - listed
        require(not dropped, "record", f"the departure of {sorted(dropped)} was taken back")

    def departed(self, run, departure):
        run.departed[departure.member.id] = departure.reason
        run.departed_in[departure.member.id] = departure.generation
        self._world.count(f"departure: {pb.Departure.Reason.Name(departure.reason).lower()}")
        trainer = self._trainer(departure.member)
        if departure.reason == pb.Departure.LEFT and trainer in run.completed:
            self._world.fail("finish", f"{trainer} has finished, but is recorded as having left")
        self._check_host_rules(departure, trainer)
        if "no sign of it" in departure.detail:
            self._world.count("holders are given up as vanished")
            vanished = trainer.was_unreachable or trainer.state == DEAD
            self.require(
                vanished, "holders", f"the port of {trainer} answered, yet it was given up"
            )
        if departure.member.id in self.memory.departed_before:
            return
        if departure.reason in (*_FOR_A_FAULT, pb.Departure.UNREACHABLE):
            is_gone = trainer.state == DEAD or _ended_unanswered(trainer)
            self.require(trainer.harmed or is_gone, "innocence", departure.detail)
        if departure.reason == pb.Departure.STALLED:  # Or this timeout would hide any deadlock.
            self.require(trainer.was_halted or trainer.state == DEAD, "progress", departure.detail)

    def _check_host_rules(self, departure, trainer):
        world = self._world
        if departure.reason == pb.Departure.DISPLACED or "with its host" in departure.detail:
            trainer.dismissed = True
        if "with its host: it failed" in departure.detail:
            world.count("a host that keeps failing is put out")
            neighbours = (each for each in world.trainers.values() if each.host == trainer.host)
            self.require(any(each.harmed for each in neighbours), "innocence", departure.detail)
        if departure.reason == pb.Departure.SILENT and world.plan.has_proxy:
            world.count("a freeze is found behind a proxy")
            self.require(trainer.has_frozen, "innocence", departure.detail)

    def _new_generation(self, old, new, run):
        require, before, verdict = self.require, old.generation, new.decided.number
        ids = run.members[new.generation]
        survivors = tuple(each for each in run.members[before] if each not in run.departed)
        require(ids[: len(survivors)] == survivors, "record", "the survivors lost their order")
        back = [each for each in ids[len(survivors) :] if each in run.departed]
        require(not back, "identity", f"{back} came back as the same member")
        held = any((before, member) in run.held for member in survivors)
        require(held, "holders", "a generation has no holder")
        for member in survivors:
            require((before, member) in run.asked, "verdict", f"{member} has not reported")
            problem = f"vote {verdict} passed without {member}"
            require(run.casts[before, member] >= verdict, "verdict", problem)
        problem = f"vote {run.passed[before]} passed, but the verdict is {verdict}"
        require(verdict >= run.passed[before], "verdict", problem)
        run.verdicts[before] = verdict
        if verdict > run.passed[before]:
            self._world.count("a verdict passes a vote that nobody saw pass")
        elif any(run.seen[before, member] < verdict for member in survivors):
            self._world.count("a vote is seen to pass by some ranks only")
        if any(run.casts[before, member] > verdict for member in survivors):
            self._world.count("a verdict fails a vote that some had cast")
        if len(ids) < new.spec.min_size:
            self._world.count("a generation is below min_size")
        if len(ids) > len(survivors):
            self._world.count("a joiner is admitted")
        if new.hand_over:
            self._world.survival.hand_over_began(new, run)
        self._compare_answers(run)

    def _run_ended(self, record, run):
        if record.outcome == pb.FINISHING:
            self._world.count("a run waits for exits")
        elif record.outcome == pb.FINISHED:
            self._world.count("a run finishes")
            self.require(run.completed, "finish", "the run finished, but none of its workers has")
            for trainer in sorted(run.completed, key=str) if self._world.plan.uses_steps else ():
                closed = trainer.lifecycle.has_finished
                well = trainer.ended_well if self._world.plan.has_launcher else closed
                self.require(well, "finish", f"the run finished, but {trainer} has not ended well")
        elif record.outcome_detail.startswith("training finished"):
            self._world.count("a failure after training ends a run")
            trainers = self._world.trainers.values()
            cause = any(t.harmed or t.dismissed or t.oddity or _leaves(t) for t in trainers)
            cause |= any(t.has_failed for t in trainers)  # In a step that a stop made needless.
            # An outage of the controller can outlast a worker's wait for its goodbye to be stored.
            cause |= any(
                run.departed.get(t.lifecycle.member.id) in _FOR_A_FAULT for t in run.completed
            )
            self.require(cause or self._world.faults.were_rough, "finish", record.outcome_detail)
        elif record.outcome_detail.startswith("all left"):
            self._world.survival.state_was_lost(record)
        elif record.outcome_detail.startswith("all state lost"):
            self._world.count("all state is lost")
            self._world.survival.state_was_lost(record)
            for member in record.members:
                trainer = self._trainer(member)
                able = not (trainer.harmed or member.id in run.departed or trainer.state == DEAD)
                problem = f"the run ended although {trainer} holds the state"
                self.require(not (able and trainer.lifecycle.holder), "holders", problem)

    # What the programs see

    def agreed(self, trainer, flag, answer):
        lifecycle = trainer.lifecycle
        self._world.note(
            trainer, f"agree({flag}) gives {answer} in vote {lifecycle.decided.number}"
        )
        self.require(flag or not answer, "commit", f"{trainer} was overruled in agree()")
        if self.memory.has_given_up(trainer):
            return
        run = self.runs[lifecycle.run_id]
        run.answers[lifecycle.decided.number][lifecycle.member.id] = answer
        self._compare_answers(run, [lifecycle.decided.number])

    def _compare_answers(self, run, votes=None):
        for vote in votes or run.answers:
            answers = {said for who, said in run.answers[vote].items() if who not in run.departed}
            self.require(len(answers) < 2, "commit", f"survivors differ about vote {vote}")

    def completed(self, trainer):
        run, plan = self.runs[trainer.lifecycle.run_id], self._world.plan
        if self.memory.has_given_up(trainer):
            return
        run.completed.add(trainer)
        if plan.uses_steps:
            self.history.completed(trainer, run)

    def _mismatch(self, trainer, problem):
        odd = [each for each in self._world.trainers.values() if each.oddity]
        self.require(odd, "calls", problem)
        self._world.count("a newcomer takes the blame")
        # Where the oldest member is the odd one, nobody is left to tell it by.
        generation = trainer.worker.group.generation
        oldest = self._trainer(generation.members[0])
        is_new = trainer.oddity or trainer.lifecycle.on_probation or oldest.oddity
        # An initial member whose first transfer has failed gets the state as a joiner does.
        is_new = is_new or (generation.rank in generation.newcomers and not trainer.has_committed)
        self.require(is_new, "newcomer", problem)

    def ended(self, trainer, error):
        lifecycle, problem = trainer.lifecycle, f"{trainer} ended with {error!r}"
        run = self.runs.get(lifecycle.run_id or lifecycle.view.record.run_id) or Run()
        outcome = run.record.outcome if run.record else None
        is_affected = trainer.harmed or trainer.dismissed
        if error is None or isinstance(error, Bug):
            return
        if isinstance(error, ec.JobEnded) and "would fail alike" in str(error):
            self._world.count("a job stops after two failed workers")
            self.require(self._world.survival.has_failed_in_turn(run), "innocence", problem)
        elif lifecycle.exit_reason.end is End.FINISHED and isinstance(error, ec.Released):
            self._world.count("a joiner is released")
            self.require(run.has_trained, "finish", problem)
        elif isinstance(error, ec.JobEnded):
            self.require(outcome == pb.ENDED or self.memory.has_lost(lifecycle), "finish", problem)
        elif isinstance(error, ec.MismatchError):
            self._mismatch(trainer, problem)
        elif isinstance(error, ec.CommError) and is_affected and trainer.is_past_commit:
            self.require(
                self._world.plan.bare_call == "uncaught" or lifecycle.exit_reason, "calls", problem
            )
        elif isinstance(error, ec.Evicted):
            purpose = (pb.Departure.EXCLUDED, pb.Departure.UNREACHABLE)
            meant = run.departed.get(lifecycle.member.id) in purpose
            self.require(is_affected or meant, "innocence", problem)
        elif isinstance(error, ec.ConfigError) and "keeps host" in str(error):
            self.require(f"host {trainer.host!r}" in str(error), "innocence", problem)
        elif isinstance(error, ec.Released | ec.Revoked | ec.ConfigError):
            self.require(trainer.dismissed or trainer.worker.voting.leaving, "calls", problem)
        else:
            self._world.fail(
                "progress" if isinstance(error, ec.Timeout) else "calls", problem, error
            )
