"""What the simulated users run: a training loop on `steps`, or one on `agree` and `shrink`."""

import contextlib
import zlib

import numpy as np

import elastic_comm as ec
from elastic_comm.communicator import Communicator
from elastic_comm.worker import Worker
from simulation.scheduler import Halt, Process, Thread, Time

WORK, LOGGING, SPLITTING = "work", "logging", "splitting"  # The programs' own collectives.


class Bug(Exception):
    """Raised by a user's code."""


class Trainer(Process):
    def __init__(self, world, name, config):
        super().__init__(world.scheduler, name)
        self.world, self.config, self.host = world, config, config.host
        self.comm = self.worker = self.lifecycle = self.links = None
        self.killed = self.ended_well = False
        self.harmed = False  # A fault was aimed at it, so it may be removed.
        self.was_halted = False
        self.was_unreachable = False  # For other workers.
        self.adopted = None  # The run, the term and the number of its generation.
        self.dismissed = False  # It was told to abort, or evicted.
        self.interrupted = False  # Ctrl-C cuts its next vote short, and is caught.
        self.whim = None  # What its user does in the next step.
        # Two arrays, so that a transfer can break off between them.
        self.weights = np.array([world.random.randrange(world.plan.first_states)], np.int64)
        self.optimizer = np.array([0, self.weights.item()], np.int64)  # Steps so far, and a copy.
        Thread(self, self._main)

    @property
    def training_state(self):
        """Steps so far and weights, or -1 for those of a state that is not whole."""
        (count, copy), weights = self.optimizer.tolist(), self.weights.item()
        return count, weights if weights == copy else -1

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

    def _save(self, moment):
        if self.world.plan.fails_afterwards:
            self._compute()
        if self.world.random.random() < self.world.plan.fails_afterwards:
            self.world.count(f"a user fails {moment} closing")
            self.harmed = True
            raise Bug

    def _compute(self):
        Time.sleep(self.world.plan.step_seconds * self.world.random.uniform(0.5, 1))

    def _train(self):
        world, comm = self.world, self.comm
        state = {"optimizer": self.optimizer, "weights": self.weights}
        if world.plan.calls_on_change:
            comm.on_change(lambda _: self.worker.usable_group().exchange(SPLITTING, None))
        for loop, count in enumerate(world.plan.loops):
            for step in comm.steps(count, state):
                attempt = Attempt(self, loop, step.index)
                try:
                    with step:
                        self._step(step, attempt)
                except KeyboardInterrupt:
                    continue
                finally:
                    self.worker.dispatcher.in_flight.clear()
                    self.interrupted = False
                if not step.committed:
                    world.rules.discarded(self, attempt)
                    continue
                world.faults.passing("commit", self)
                if world.random.random() < 0.2:
                    self._compute()
                world.rules.commit(self, attempt)
                self.optimizer[:] = attempt.before[0] + 1, attempt.result
                self.weights[0] = attempt.result
                if world.plan.calls_after_commit:
                    with contextlib.suppress(ec.CommError):
                        self.worker.usable_group().exchange(LOGGING, None)
            if comm.status == "joining":
                world.count("a joiner skips a loop")
            elif world.plan.agrees_between_loops:
                try:
                    self._agree(world.random.random() < 0.8)
                except ec.Evicted:
                    if loop == len(world.plan.loops) - 1:
                        raise

    def _step(self, step, attempt):
        world, whim = self.world, self.whim
        self.whim = None
        self._compute()
        if whim:
            world.count(f"a user {whim}")
        # Who misses a commit also misses the calls that follow it, which is the program's fault.
        calls_follow = world.plan.agrees_between_loops or world.plan.calls_after_commit
        if whim == "interrupts the vote" and not calls_follow:
            self.interrupted = self.harmed = True
        if whim == "raises":
            raise Bug
        if whim == "stops the loop":
            step.stop()
            world.rules.may_stop(attempt)
        if whim in ("discards", "discards and skips the rest"):
            step.discard()
            attempt.objected = True
            if whim != "discards":
                return
        if world.plan.agrees_in_steps:
            self._agree(world.random.random() < 0.9)
        if world.plan.overlaps:
            self.worker.dispatcher.in_flight.append(attempt.all_reduce)
        else:
            attempt.all_reduce()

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
                rows = self._try_exchange((done, self.worker.protocol.joiners_wait()))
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
        self.result, self.objected = None, False

    def __str__(self):
        return f"step {self.place} in generation {self.generation.number}"

    def all_reduce(self):
        world, group = self.trainer.world, self.trainer.worker.usable_group()
        rows = group.exchange(WORK, (self.place, self.before, world.random.getrandbits(30)))
        self.result = zlib.crc32(repr(rows).encode())
        world.rules.worked(self.trainer, self, rows)
