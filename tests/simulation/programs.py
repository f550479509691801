"""What the simulated users run: a training loop on `steps`, or one on `agree` and `shrink`."""

import math
import zlib

import numpy as np

import elastic_comm as ec
from elastic_comm.api.communicator import Communicator
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.slots import RESTART_VARIABLE
from simulation.data_plane import LOGGING, VALIDATION
from simulation.history import BARE, BETWEEN, RETRY, STEP, Update
from simulation.scheduler import Halt, Process, Thread, Time

WORK, SPLITTING, EXTRA = "work", "splitting", "extra"  # The programs' own collectives.
STEP_WHIMS = (
    "raises",
    "interrupts the vote",
    "stops the loop",
    "discards",
    "discards and skips the rest",
)
WHIMS = (*STEP_WHIMS, "raises in its update", "raises in a retry")
ODDITIES = ("makes other calls", "makes another update")


class Bug(Exception):
    """Raised by a user's code."""


def _hash(*values):
    return zlib.crc32(repr(values).encode())


class Trainer(Process):
    def __init__(self, world, name, config, environment):
        super().__init__(world.scheduler, name)
        self.world, self.config, self.host = world, config, config.host
        self.environment, self.slots, self.on_exit = environment, [], None
        self.restarted = bool(environment.get(RESTART_VARIABLE))
        self.comm = self.worker = self.lifecycle = self.links = None
        self.killed = self.ended_well = False
        self.harmed = False  # A fault was aimed at it, so it may be removed.
        self.was_halted = False
        self.was_unreachable = False  # For other workers.
        self.adopted = None  # The run, the term and the number of its generation.
        self.has_frozen = False
        self.dismissed = False  # It was told to abort, or evicted.
        self.interrupted = False  # Ctrl-C cuts its next vote short, and is caught.
        self.whim = None  # What its user does at the next opportunity.
        self.oddity, self.script = None, 0  # How it differs as a joiner, and its script's digest.
        self.has_trained = False  # It has been handed a step since it last became a member.
        self.has_committed = False
        self.has_proved = False  # It has ever held a state that was not on probation.
        self.has_failed = False  # In a step or a retry.
        self.is_past_commit = False  # The library cannot know whether its update is over.
        self.began_loop_at = math.inf
        self.has_asked_to_exit = False
        self.spares = []  # Those that waited when it exited with a whole state.
        self.lines_held = set()
        # Two arrays, so that a transfer, a copy or an update can break off between them.
        self.weights = np.array([world.random.randrange(world.plan.first_states)], np.int64)
        self.optimizer = np.array([0, self.weights.item()], np.int64)  # Steps so far, and a copy.
        self._making = None
        Thread(self, self._main)

    @property
    def training_state(self):
        """Steps so far and weights, or -1 for those of a state that is not whole."""
        (count, copy), weights = self.optimizer.tolist(), self.weights.item()
        return count, weights if weights == copy else -1

    @property
    def intended_state(self):
        """As it will be after the update in progress."""
        return self._making or self.training_state

    def _main(self):
        world = self.world
        try:
            self.worker = Worker(self.config, None)
            self.comm, self.lifecycle = Communicator(self.worker), self.worker.lifecycle
            self.after_event = world.rules.watcher(self)
            self.worker.agent.start()
            with self.comm:
                self.comm.ready.wait()
                if self.comm.joined_late:
                    self._become_odd()
                    Time.sleep(world.random.uniform(0, 0.2))
                (self._train if world.plan.uses_steps else self._agree_and_shrink)()
                world.rules.completed(self)
                self._save("before")
            self._save("after")
        except Halt:
            pass
        except BaseException as error:
            world.worker_ended(self, error)
        else:
            world.worker_ended(self, None)

    def _become_odd(self):
        world = self.world
        if not world.faults.over and world.random.random() < world.plan.odd_joiners:
            self.oddity, self.script = world.random.choice(ODDITIES), world.random.randrange(2)
            world.count(f"a newcomer {self.oddity}", self)

    def _save(self, moment):
        if self.world.plan.fails_afterwards:
            self._compute()
        if self.world.random.random() < self.world.plan.fails_afterwards:
            self.world.count(f"a user fails {moment} closing")
            self.harmed = True
            raise Bug

    def _compute(self):
        Time.sleep(self.world.plan.step_seconds * self.world.random.uniform(0.5, 1))

    def _has_whim(self, *whims):
        """The one among these that its user has now."""
        if (whim := self.whim) not in whims:
            return None
        self.whim = None
        self.world.count(f"a user {whim}", self)
        return whim

    def _train(self):
        world, plan, comm = self.world, self.world.plan, self.comm
        state = {"optimizer": self.optimizer, "weights": self.weights}
        if plan.calls_on_change:
            comm.on_change(lambda _: self.worker.usable_group().exchange(SPLITTING, None))
        for loop, count in enumerate(plan.loops):
            self._loop(loop, comm.steps(count, state))
            if self.worker.is_behind:
                world.survival.skipped(self, loop)
                world.faults.passing("restart", self)
                self._compute()
            if plan.retries_after_loops:
                self._retry(BETWEEN)
            if comm.status == "joining":
                world.count("a joiner skips a loop")
            elif plan.agrees_between_loops:
                try:
                    self._agree(world.random.random() < 0.8)
                except ec.Evicted:
                    if loop == len(plan.loops) - 1:
                        raise

    def _loop(self, loop, steps):
        world, history, was_discarded = self.world, self.world.rules.history, False
        self.began_loop_at, step = Time.monotonic(), None
        try:
            for step in steps:
                attempt = Attempt(self, loop, step.index)
                self.has_trained, self.is_past_commit, was_discarded = True, False, True
                try:
                    with step:
                        self._step(step, attempt)
                except KeyboardInterrupt:
                    continue
                finally:
                    self.worker.dispatcher.in_flight.clear()
                    self.interrupted = False
                if step.committed:
                    was_discarded = False
                    self._after_commit(step, attempt)
                else:
                    history.discarded(self, attempt)
        except (Bug, ec.CommError):
            is_done = step is not None and self.is_past_commit and step._loop._state.is_over
            if self.has_trained and not is_done:
                world.survival.parts(self)
            raise
        finally:
            steps.close()  # As a `for` statement that holds the only reference would.
        if not self.worker.is_joining:
            self.lines_held.add(history.lines.get(self.training_state))
            history.loop_ended(self, loop)
            if was_discarded:
                world.survival.stopped_after_commit(self, loop)

    def _step(self, step, attempt):
        world, plan = self.world, self.world.plan
        self._compute()
        whim = self._has_whim(*STEP_WHIMS)
        # Who misses a commit also misses the calls that follow it, which is the program's fault.
        calls_follow = plan.agrees_between_loops or plan.bare_call or plan.retries_after_commits
        if whim == "interrupts the vote" and not (calls_follow or plan.retries_after_loops):
            self.interrupted = self.harmed = True
        has_bad_sample = attempt.place == plan.bad_step and self.comm.rank == 0
        if whim == "raises" or has_bad_sample:
            world.survival.fails(self, attempt.place)
            raise Bug
        if whim == "stops the loop":
            step.stop()
            world.rules.history.stops(self, attempt)
            attempt.stops = True
        if whim in ("discards", "discards and skips the rest"):
            step.discard()
            attempt.objected = True
            if whim != "discards":
                return
        if plan.agrees_in_steps:
            self._agree(world.random.random() < 0.9)
        if self.oddity == "makes other calls":
            self.worker.usable_group().exchange(EXTRA, None)
        if plan.overlaps:
            self.worker.dispatcher.in_flight.append(attempt.all_reduce)
        else:
            attempt.all_reduce()

    def _after_commit(self, step, attempt):
        world, plan, history = self.world, self.world.plan, self.world.rules.history
        self.is_past_commit = self.has_committed = True
        world.faults.passing("commit", self)
        if world.random.random() < 0.2:
            self._compute()
        history.commit(self, attempt)
        if attempt.stops:
            history.stops(self, attempt)
        self._update(Update(STEP, attempt.place, attempt.result))
        has_caught = self._call_bare(attempt.place) if plan.bare_call else False
        if plan.retries_after_commits:
            self._retry(RETRY)
        if world.random.random() < plan.stops_after_commits:
            world.count("a user stops after the commit", self)
            step.stop()
            history.stops(self, attempt)
        self.is_past_commit = has_caught or self.worker.missed_work

    def _update(self, update):
        world, (count, weights) = self.world, self.training_state
        count += update.kind == STEP
        weights = _hash(weights, update) + (self.oddity == "makes another update")
        self._making = count, weights
        world.rules.history.updates(self, update, self._making)
        self.optimizer[:] = self._making
        if world.plan.slow_updates:
            world.faults.passing("update", self)
            Time.sleep(world.random.uniform(0, 0.1) * world.plan.step_seconds)
        if update.kind != BETWEEN and self._has_whim("raises in its update"):
            raise Bug
        self.weights[0], self._making = weights, None
        self.lines_held.add(world.rules.history.lines.get(self.training_state))

    def _reduce(self, purpose):
        """No two calls have the same result."""
        row = self.world.random.getrandbits(30)
        return _hash(self.worker.usable_group().exchange(purpose, row))

    def _call_bare(self, place):
        """Says whether it has caught an error."""
        try:
            value = self._reduce(LOGGING)
        except ec.CommError:
            if self.world.plan.bare_call == "uncaught":
                self.world.count("a bare call ends its worker", self)
                self.harmed = True
                raise
            self.world.count("a bare call's error is caught", self)
            return True
        if self.world.plan.bare_call != "only logs":
            self._update(Update(BARE, place, value))
        return False

    def _retry(self, kind):
        world, attempts = self.world, []

        def validate(attempt):
            if attempts:
                world.count(f"a {kind} is done again", self)
            attempts.append(attempt)
            Time.sleep(world.random.uniform(0, 0.3) * world.plan.step_seconds)
            if self._has_whim("raises in a retry"):
                world.survival.fails(self, self.lifecycle.position)
                raise Bug
            return self._reduce(VALIDATION)

        if (value := self.comm.retry(validate)) is not None:
            line = world.rules.history.lines.get(self.training_state)
            self._update(Update(kind, line[-1].place if line else None, value))

    def _agree(self, flag):
        answer = self.comm.agree(flag)
        self.world.rules.agreed(self, flag, answer)
        return answer

    def _agree_and_shrink(self):
        comm, random, done = self.comm, self.world.random, 0
        joining = comm.joined_late
        while done < sum(self.world.plan.loops):
            try:
                if joining:
                    comm.grow()
                    joining = False
                self._compute()
                rows = self._try_exchange((done, self.worker.voting.joiners_wait()))
                if self._agree(rows is not None):
                    done = max(row[0] for row in rows) + 1
                    joining = any(row[1] for row in rows)
                elif comm.size > 2 and random.random() < 0.05:
                    rank = (comm.rank + random.randrange(1, comm.size)) % comm.size
                    comm.shrink([rank])
                else:
                    comm.shrink()
            except ec.Evicted:
                if comm.status == "aborted":
                    raise
                joining = True

    def _try_exchange(self, row):
        group = self.worker.usable_group()
        try:
            return group.exchange(WORK, row)
        except ec.CommError:
            return None


class Attempt:
    """Its result differs from that of any other attempt, so that a wrong commit shows."""

    def __init__(self, trainer, loop, index):
        self.trainer, self.place = trainer, (loop, index)
        self.generation = trainer.worker.group.generation
        self.before = trainer.training_state
        self.line = trainer.world.rules.history.lines.get(self.before)
        self.saw_joiners = trainer.worker.voting.joiners_wait()
        self.result, self.objected, self.stops = None, False, False

    def __str__(self):
        return f"step {self.place} in generation {self.generation.number}"

    def all_reduce(self):
        world, group = self.trainer.world, self.trainer.worker.usable_group()
        rows = group.exchange(WORK, (self.place, self.before, world.random.getrandbits(30)))
        self.result = _hash(rows)
        world.rules.history.worked(self.trainer, self, rows)
