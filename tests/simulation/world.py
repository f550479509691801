"""One simulation: a job with its controllers, store, launcher and operator, made from a seed."""

import contextlib
import gc
import logging
import traceback
from collections import Counter
from dataclasses import replace

from elastic_comm.config import Config
from elastic_comm.controller.machine.actions import Refusal
from elastic_comm.errors import Released
from elastic_comm.proto import control_pb2 as pb
from simulation.control_plane import Controller, Etcd
from simulation.faults import Faults
from simulation.hosts import Host
from simulation.network import Network
from simulation.plan import draw_plan
from simulation.programs import Trainer
from simulation.rules import RULES, Rules
from simulation.scheduler import DEAD, START, Process, Scheduler
from simulation.survival import Survival

JOB = "job"
WORKERS_MAX = 24
CALM_SECONDS_MAX = 20.0  # Less than a call's timeout, which would hide a deadlock.
LAUNCHER_SECONDS_MAX = 60.0  # It may wait out a timeout for the outcome of a run.


class Violation(Exception):
    def __init__(self, seed, rule, problem, focus):
        super().__init__(seed, rule, problem, focus)
        self.seed, self.rule, self.problem, self.focus = seed, rule, problem, focus

    def __str__(self):
        focus = f' --focus "{self.focus}"' if self.focus else ""
        return (
            f"seed {self.seed}: {self.problem}\n  rule {self.rule!r}: {RULES[self.rule]}\n"
            f"  replay: PYTHONPATH=tests python -m simulation --replay {self.seed}{focus}"
        )


class World:
    """Needs `stand_ins.installed`."""

    def __init__(self, seed, trace, focus):
        self.seed, self._trace, self._focus = seed, trace, focus
        self.scheduler = Scheduler.current = Scheduler(seed)
        self.scheduler.world, self.random = self, self.scheduler.random
        self.plan = draw_plan(self.random, focus)
        self.reached = Counter()
        self.violation = None
        self.network = Network(self.random)
        self.rules, self.faults, self.etcd = Rules(self), Faults(self), Etcd(self)
        self.survival = Survival(self)
        self.trainers, self.controllers, self.hosts = {}, {}, {}
        self.refusals = {}  # Why a launcher has not restarted.
        self._outside = Process(self.scheduler, "world")
        self._addresses = [f"127.0.0.{n + 1}:1" for n in range(self.plan.controllers)]
        self._second_run_is_due = self.plan.runs_twice
        self._controllers_started, self._looked_at = 0, None

    def run(self):
        """Returns what it reached, or raises Violation."""
        logging.getLogger("elastic_comm").setLevel(logging.INFO if self._trace else logging.WARNING)
        self.after(0, self._begin)
        try:
            self.scheduler.run()
        except Exception as error:
            self.fail("calls", f"{self.scheduler.process} crashed: {error!r}", error)
        for process in self.scheduler.processes:
            for error in process.crashes():
                # It explains whatever else went wrong.
                self.violation, self.scheduler.over = None, False
                self.fail("calls", f"a task of {process} crashed: {error!r}", error)
        self.scheduler.wind_up()
        for trainer in self.trainers.values():
            for slot in trainer.slots:
                slot.close()
        if self.violation:
            raise self.violation
        return self.reached

    def after(self, seconds, callback, *args):
        self._outside.call_later(seconds, callback, *args)

    def note(self, who, what):
        if self._trace and not self.scheduler.over:
            self._trace(f"{self.scheduler.now - START:9.4f}  {who!s:8}{what}")

    def count(self, what, who="world"):
        if not self.scheduler.over:
            self.reached[what] += 1
            self.note(who, f"* {what}")

    def fail(self, rule, problem, error=None):
        if not self.scheduler.over:
            self.note("world", f"BROKEN: {problem}")
            if error:
                self.note("world", "".join(traceback.format_exception(error)))
            self.violation = Violation(self.seed, rule, problem, self._focus)
            self.scheduler.over = True

    # The course of a simulation

    def _begin(self):
        plan, random = self.plan, self.random
        self.note("world", plan)
        self.network.lag = random.choice((0, 0.02, 0.2))
        self.scheduler.preemption = random.choice((0, 0.05, 0.3))
        for address in self._addresses:
            self._start_controller(address)
        self._start_run()
        seconds = sum(plan.loops) * plan.step_seconds + plan.faults * plan.heartbeat_timeout / 8
        self.faults.schedule(seconds + 0.1)
        self.after(seconds + 1.2, self._calm_down)

    def _start_run(self):
        for workers in self.plan.hosts:
            self.after(0.02 + self.random.expovariate(50), self._start_host, workers)
        for _ in range(0 if self.plan.hosts else self.plan.size):
            self.after(0.02 + self.random.expovariate(50), self.start_worker, False)

    def _calm_down(self):
        self.faults.over = True
        self.note("world", "no new faults from here on")
        calm_at = max(self.faults.until, self.scheduler.now)
        self.after(calm_at - self.scheduler.now, self._look_after, calm_at + CALM_SECONDS_MAX)

    def _look_after(self, deadline):
        """Does what a job may rightly need, which is to give it workers."""
        live, record = self.live_trainers(), self.rules.memory.in_store
        if self.hosts and record and record.run_id != self._looked_at:  # A restart begins anew.
            self._looked_at, deadline = record.run_id, self.scheduler.now + CALM_SECONDS_MAX
        if not live:
            self._end_if_deserted()
            if self.scheduler.now > deadline + LAUNCHER_SECONDS_MAX:
                self.fail("progress", "a launcher neither starts the job again nor ends")
        elif self.scheduler.now > deadline:
            rule = "autonomy" if self.plan.loses_control_plane else "progress"
            self.fail(rule, f"{', '.join(map(str, live))} did not end")
        elif self.plan.loses_control_plane:
            pass
        elif record is None or record.outcome:
            is_restart = all(each.restarted for each in live)
            needed = self.plan.min_size if is_restart else self.plan.size
            is_short = len(live) < needed or self.plan.host_size  # Or of whole hosts.
            if is_short and any(each.lifecycle and not each.lifecycle.welcomed for each in live):
                self.start_worker(False)
        elif len(live) < self.plan.min_size:
            self.start_worker(True)
        self.after(0.5, self._look_after, deadline)

    # Processes

    def live_trainers(self):
        return [each for each in self.trainers.values() if each.state != DEAD]

    def leaders(self):
        """Those that think so."""
        return [c for c in self.controllers.values() if c.state != DEAD and c.replica.leads]

    def config(self, **settings):
        plan = self.plan
        return Config(
            controller=",".join(self._addresses),
            job=JOB,
            size=plan.size,
            min_size=plan.min_size,
            max_size=plan.max_size,
            host_size=plan.host_size,
            max_host_failures=plan.max_host_failures,
            heartbeat_timeout=plan.heartbeat_timeout,
            progress_timeout=2.5 * plan.heartbeat_timeout + 2 * plan.step_seconds,
            timeout=30.0,
            connect_timeout=30.0,
            address="127.0.0.1",
            **settings,
        )

    def start_worker(self, with_run_id):
        if len(self.trainers) >= WORKERS_MAX and not self.faults.over:
            return
        if self.plan.hosts:
            return self._start_host(1)
        run_id = self.rules.record.run_id if with_run_id and self.rules.record else None
        size = self.plan.host_size
        number = len(self.trainers) // size if size else self.random.randrange(4)
        self.start_trainer(self.config(host=f"host{number}", run_id=run_id), {})

    def _start_host(self, workers):
        name = f"host{len(self.hosts)}"
        self.hosts[name] = Host(self, name, workers)

    def start_trainer(self, config, environment):
        name = f"w{len(self.trainers)}"
        self.trainers[name] = Trainer(self, name, replace(config, launch_id=name), environment)
        self.note(
            name, f"starts on {config.host}" + f" for run {config.run_id}" * bool(config.run_id)
        )
        return self.trainers[name]

    def worker_ended(self, trainer, error):
        self.note(trainer, f"ends with {error!r}" if error else "ends well")
        trainer.ended_well = error is None or isinstance(error, Released)
        self.rules.ended(trainer, error)
        self.network.kill(trainer)
        self.process_ended(trainer)

    def process_ended(self, trainer):
        for slot in trainer.slots:
            slot.lose_lock()
        if trainer.on_exit:
            self.hosts[trainer.host].call_later(self.network.delay(), trainer.on_exit)
        elif self.plan.has_launcher and not trainer.vanished:
            request = ("ReportExit", pb.ExitRequest)
            fields = {"launch_id": trainer.name, "failed": not trainer.ended_well}
            self.after(self.network.delay(), lambda: self.ask(*request, **fields))
            if trainer.killed and self.random.random() < 0.7:
                self.after(self.random.uniform(0, 0.3), self.start_worker, True)
        if self._second_run_is_due and len(self.live_trainers()) <= 1:
            self._second_run_is_due = False
            self._start_run()
        elif not self.live_trainers():
            self.after(0.35, self._end_if_deserted)

    def _end_if_deserted(self):
        """A launcher with a snapshot may yet start the job again."""
        has_finished = self.rules.record and self.rules.record.outcome == pb.FINISHED
        may_restart = not has_finished and any(each.newest for each in self.hosts.values())
        self.scheduler.over |= not (self.live_trainers() or may_restart)

    def _start_controller(self, address):
        name, self._controllers_started = (
            f"c{self._controllers_started}",
            self._controllers_started + 1,
        )
        self.note(name, f"starts at {address}")
        self.controllers[address] = Controller(self, name, address)

    def controller_ended(self, controller):
        if controller.state != DEAD:
            self.network.kill(controller)
            if not self.plan.loses_control_plane:
                seconds = self.random.choice((0.05, 0.3, 1.5)) * self.random.random()
                self.faults.until = max(self.faults.until, self.scheduler.now + seconds)
                self.after(seconds, self._start_controller, controller.address)

    def ask(self, method, kind, **fields):
        """A launcher's or an operator's call, which is not repeated if it fails."""

        async def call(service):
            with contextlib.suppress(Refusal):
                await getattr(service, method)(kind(job=JOB, **fields))

        if leaders := self.leaders():
            leader = self.random.choice(leaders)
            self.note(leader, f"is asked to {method} {fields}")
            leader.create_task(call(leader.service))

    # What the models tell

    def stored(self, record):
        if self._trace:
            members, gone = ([m.id for m in record.members], record.departures)
            departed = [each.member.id for each in gone if each.generation == record.generation]
            self.note(
                "etcd",
                f"stores run {record.run_id} {pb.Outcome.Name(record.outcome)} generation "
                f"{record.generation} {members} departed={departed} joiners={record.joiners} "
                f"vote={record.decided.number}/{record.decided.flags}"
                + " restored"
                * bool(record.restored_at),
            )
        self.rules.stored(record)

    def reported(self, trainer, report):
        if self._trace:
            seen = [
                f"{each.member}:{pb.Sighting.Kind.Name(each.kind)}" for each in report.sightings
            ]
            votes = f"cast={report.cast.number} decided={report.decided.number} "
            self.note(
                trainer,
                f"reports generation={report.generation} holder={report.holder} "
                + f"{pb.Report.Intent.Name(report.intent)} " * bool(report.intent)
                + votes * report.HasField("cast")
                + f"goodbye={pb.Departure.Reason.Name(report.goodbye)} " * bool(report.goodbye)
                + " ".join([*seen, report.fault.detail]),
            )
        if report.intent and report.generation:
            self.faults.passing("report", trainer)
        if self.plan.loses_control_plane and self.etcd.state != DEAD:
            self._lose_control_plane()

    def _lose_control_plane(self):
        if all(each.lifecycle and each.lifecycle.generation for each in self.trainers.values()):
            self.count("the control plane is lost for good")
            self.etcd.state = DEAD
            for controller in self.controllers.values():
                self.controller_ended(controller)


def simulate(seed, trace=None, **focus):
    """`trace` is called with a line for each thing that happens. `focus` overrides the Plan."""
    try:
        return World(seed, trace, focus).run()
    finally:
        Scheduler.current = Scheduler(seed)  # So that nothing keeps the world alive.
        gc.collect(0)
