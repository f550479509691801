"""The rules for a store that loses records, and what remains true once it has.

While the store lags, the truth stays what it was. The controller's first new generation or outcome
settles the matter: what its record lacks at that moment is given up, and never comes back.
"""

from elastic_comm.controller.machine import presence
from elastic_comm.proto import control_pb2 as pb
from simulation.scheduler import Time

_UNPROVEN = (pb.Departure.DIED, pb.Departure.SILENT)


def _key(record):
    return record.run_id, record.term, record.generation


def _departures(record):
    current = (each for each in record.departures if each.generation == record.generation)
    return {(record.run_id, each.generation, each.member.id, each.reason) for each in current}


class Memory:
    def __init__(self, world, rules):
        self._world, self._rules = world, rules
        self.in_store = None
        self.was_lost = self._lags = False
        self.departed_before = set()  # The store may have lost these members' departures.
        self._generations = {}  # The members of each that was ever stored, in the order of time.
        self._departures_seen = {}  # By each worker, when the store went back.
        self._given_up, self._lost_runs = set(), set()

    def has_given_up(self, trainer):
        return trainer.adopted in self._given_up

    def goes_on_unaware(self, trainer):
        """For a worker whose generation was given up: it may, until it hears of a later term."""
        term = trainer.worker.agent.session._mirror.record.term
        is_unaware = trainer.lifecycle.exit_reason is not None or term == trainer.adopted[1]
        self._rules.require(is_unaware, "memory", f"{trainer} goes on as a second line")

    def is_in_the_past(self, member):
        """It was removed, which the store has lost. So the controller may give it verdicts."""
        return self._lags and member in self.departed_before

    def has_lost(self, lifecycle):
        """Whether a worker may rightly hear that its run is unknown."""
        run = self._rules.runs.get(lifecycle.run_id)
        if not self.was_lost or run is None:
            return False
        if lifecycle.run_id in self._lost_runs or run.record.outcome:
            return True
        members = (t for t in self._world.live_trainers() if t.adopted and self._can_tell(t))
        return not any(each.adopted[0] == lifecycle.run_id for each in members)

    def _can_tell(self, trainer):
        """Whether nothing has kept it from bringing its record."""
        hindered = trainer.harmed or self._world.faults.have_hit_controllers
        return not hindered and trainer.lifecycle.exit_reason is None

    def went_back(self, record):
        self.in_store, self.was_lost, self._lags = record, True, True
        self.departed_before = {each for run in self._rules.runs.values() for each in run.departed}
        for trainer in self._world.live_trainers():
            if trainer.adopted:
                self._departures_seen[trainer] = _departures(trainer.lifecycle.view.record)

    def stored(self, new):
        """Whether it is a decision, to which all other rules apply."""
        old, self.in_store = self.in_store, new
        ids = [member.id for member in new.members]
        if new.restored_at and new.restored_at != (old and old.restored_at):
            self._restored(new, ids)
            return False
        if not self._lags:
            self._generations.setdefault(_key(new), ids)
            return True
        if old is not None and _key(old) == _key(new) and not new.outcome:
            self._note_departures(new)
            return False
        self._give_up_all_after(old, new)
        self._generations.setdefault(_key(new), ids)
        return bool(new.generation) or not new.outcome_detail.startswith("all state lost")

    def _restored(self, new, ids):
        require = self._rules.require
        self._world.count("a record is restored")
        require(self.was_lost, "memory", "a record was restored, though none was lost")
        require(self._generations.get(_key(new)) == ids, "memory", "it never was stored")
        require(_key(new) not in self._given_up, "memory", "a generation that was given up is back")
        self._lags = True
        self._note_departures(new)

    def _note_departures(self, record):
        run = self._rules.runs[record.run_id]
        if _key(run.record) == _key(record):
            for departure in record.departures:
                if departure.member.id not in run.departed:
                    self._rules.departed(run, departure)

    def _give_up_all_after(self, old, new):
        rules, keys, self._lags = self._rules, list(self._generations), False
        kept = keys.index(_key(old)) + 1 if old is not None and _key(old) in keys else 0
        lost = set(keys[kept:]) - self._given_up
        self._check_loss(lost, old, new)
        self._given_up |= lost
        self._lost_runs |= {key[0] for key in lost} - {old and old.run_id}
        if old is not None and (lost or old != rules.record):
            self._rewind(rules.runs[old.run_id], old, bool(lost))
        rules.record = old

    def _check_loss(self, lost, old, new):
        world, require = self._world, self._rules.require
        is_aborted = new.outcome_detail == "aborted"
        departed = {each.member.id: each.reason for each in new.departures}
        patience = presence.missing_member_timeout(world.plan.heartbeat_timeout)
        for trainer in () if is_aborted else world.live_trainers():
            if old and trainer.adopted == _key(old) and self._can_tell(trainer):
                known = self._departures_seen.get(trainer, set()) - _departures(old)
                known = [each for each in known if each[:2] == (old.run_id, old.generation)]
                require(not known, "memory", f"{trainer} knew of the departures {sorted(known)}")
            if trainer.adopted not in lost or trainer.lifecycle.exit_reason is not None:
                continue
            world.count("a generation with live members is given up")
            problem = f"the controller went on without {trainer}, which has a later record"
            require(not self._can_tell(trainer), "memory", problem)
            if old and old.restored_at and departed.get(trainer.lifecycle.member.id) in _UNPROVEN:
                require(Time.time() >= old.restored_at + patience, "memory", f"too soon: {problem}")
            trainer.harmed = True

    def _rewind(self, run, record, has_lost_generations):
        """Only what the members of `record` have seen still binds the run."""
        last = record.generation
        is_lost = has_lost_generations or run.record.outcome != record.outcome
        is_lost |= bool(run.departed.keys() - {each.member.id for each in record.departures})
        run.record, known, run.departed = record, run.departed, {}
        for departure in record.departures:
            if departure.member.id in known:
                run.departed[departure.member.id] = departure.reason
            else:
                self._rules.departed(run, departure)
        if not is_lost:
            return
        self._world.faults.were_rough = True
        for table in (run.members, run.passed):
            for generation in [each for each in table if each > last]:
                del table[generation]
        run.verdicts = {each: vote for each, vote in run.verdicts.items() if each < last}
        for table in (run.casts, run.seen):
            for key in [key for key in table if key[0] > last]:
                del table[key]
        run.held, run.asked = ({k for k in each if k[0] <= last} for each in (run.held, run.asked))
        members = [each for each in record.members if each.id not in run.departed]
        trainers = [self._world.trainers[each.launch_id] for each in members]
        trainers = [each for each in trainers if each in self._world.live_trainers()]
        trainers = [each for each in trainers if each.adopted and not self.has_given_up(each)]
        seen = [
            run.seen[last, each.lifecycle.member.id]
            for each in trainers
            if not each.lifecycle.exit_reason
        ]
        run.passed[last] = max(seen, default=0)
        for vote in [vote for vote in run.answers if vote > run.passed[last]]:
            del run.answers[vote]
        lines = self._rules.history.lines
        held = [len(lines.get(t.intended_state, ())) for t in trainers if t.lifecycle.holder]
        del run.line[max(held, default=len(run.line)) :]
        run.loop_ends = {key: end for key, end in run.loop_ends.items() if end[0] < last}
        run.stoppers.clear()
        run.overlooked.clear()
        run.completed = {each for each in run.completed if not self.has_given_up(each)}
