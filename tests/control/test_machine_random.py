"""Seeded random faults against model workers, which vote among themselves as real ones do."""

import random
from collections import Counter, defaultdict

import pytest
from scenario import GROW, SHRINK, Scenario, reasons, saw, vote

from elastic_comm.controller import records
from elastic_comm.proto import control_pb2 as pb

SIZE, MAX_SIZE = 4, 5
JOINERS_WAIT = 1 << 16  # A bit in the vote, so that all members stop for a grow together.


class ModelWorker:
    def __init__(self, world, name, run_id):
        self.world, self.name = world, name
        self.active = True
        self.record = pb.Record()  # Of the generation that it has adopted.
        self.holder = False
        self.intent = GROW
        self.fault = None
        self.cast = self.decided = vote(0)
        self.sightings = []
        world.arrive(name, run_id=run_id, intent=GROW, size=SIZE, max_size=MAX_SIZE)

    @property
    def peers(self):
        return [self.world.workers[member.id] for member in self.record.members]

    def post(self, **extra):
        votes = bool(self.intent or extra)
        if self.name in self.world.streams:
            self.world.outbox[self.world.streams[self.name]] = self.world.prepare(
                self.name,
                run_id=self.record.run_id or self.world.reports[self.name].run_id,
                generation=self.record.generation,
                holder=self.holder,
                intent=self.intent,
                fault=self.fault,
                cast=self.cast if votes else None,
                decided=self.decided if votes else None,
                sightings=self.sightings,
                **extra,
            )

    def send(self, **extra):
        self.post(**extra)
        self.world.hand_over()

    def read_view(self):
        view = self.world.views[self.name]
        record = view.record
        if record.outcome or self.name in reasons(record):
            self.stop()
        elif self.name in [member.id for member in record.members]:
            if record.generation > self.record.generation:
                self.adopt(record)
            elif view.HasField("fault") or records.current_departures(record):
                self.intent = self.intent or self.world.random.choice([SHRINK, GROW])

    def adopt(self, record):
        if self.holder:
            # Nothing that it applied is taken back, and it has the results of all that it applies.
            assert self.decided.number <= record.decided.number <= self.cast.number
            # Only those who go on must agree on flags: the dead may have seen more.
            assert self.decided.number < record.decided.number or self.decided == record.decided
        self.holder |= record.generation == 1
        self.record, self.intent, self.fault, self.sightings = record, None, None, []
        self.cast = self.decided = record.decided

    def train(self):
        if self.intent:
            return
        if not self.holder:
            self.holder = any(peer.active and peer.holder for peer in self.peers)
        elif self.cast.number == self.decided.number:
            flags = 1 << self.world.random.randrange(16)
            if self.world.views[self.name].record.joiners:
                flags = JOINERS_WAIT
            self.cast = vote(self.cast.number + 1, flags)
            self.world.ballots[self.record.generation, self.cast.number][self.name] = self.cast
        else:
            ballots = self.world.ballots[self.record.generation, self.cast.number]
            if len(ballots) == len(self.record.members):
                flags = sum({each.flags for each in ballots.values()})
                self.decided = vote(self.cast.number, flags)
                self.world.commits.add((self.record.generation, self.cast.number))
                self.intent = GROW if flags & JOINERS_WAIT else None

    def watch_links(self):
        if not self.intent and (lost := [peer.name for peer in self.peers if not peer.active]):
            kind = self.world.random.choice(pb.Sighting.Kind.values()[1:])
            self.sightings = saw(kind, lost)
            self.fault, self.intent = pb.Fault(kind=pb.Fault.PEER_LOST), SHRINK

    def reconnect(self):
        if self.name not in self.world.streams:
            self.world.connect([self.name])

    def lose_stream(self):
        if self.name in self.world.streams:
            self.world.disconnect([self.name])

    def stop(self):
        self.active = False
        self.lose_stream()

    def leave(self):
        self.send(goodbye=pb.Departure.LEFT)
        self.stop()


class World(Scenario):
    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.ballots = defaultdict(dict)  # By generation and vote.
        self.commits = set()  # What anybody saw pass, even if it died or was removed.
        self.verdicts = {}  # The last vote of each generation, as stored with the next.
        self.workers = {}
        self.outbox = {}
        for _ in range(SIZE):
            self.add_worker()
        self.store_is_quick = False

    @property
    def active(self):
        return [worker for worker in self.workers.values() if worker.active]

    def add_worker(self):
        if len(self.active) <= MAX_SIZE:
            name, run_id = f"w{len(self.workers)}", self.stored.run_id if self.stored else ""
            self.workers[name] = ModelWorker(self, name, run_id)

    def hand_over(self):
        outbox, self.outbox = self.outbox, {}
        self.job.reports(outbox, self.now)
        self.advance()

    def send_together(self):
        for worker in self.active:
            worker.post()
        self.hand_over()

    def land(self):
        if self.in_flight:
            self.check_write(self.stored, self.in_flight.record)
            super().land()

    def check_write(self, old, new):
        if old is None:
            return
        assert old.outcome == pb.RUNNING
        assert new.generation - old.generation in (0, 1)
        assert new.decided.number >= old.decided.number
        assert len(new.members) <= MAX_SIZE
        departed = reasons(new)
        assert len(departed) == len(new.departures)
        assert not any(self.workers[name].active for name in departed if departed[name] == "DIED")
        survivors = [member for member in old.members if member.id not in departed]
        if new.generation == old.generation:
            assert new.members == old.members
        else:
            self.verdicts[old.generation] = new.decided.number
            assert new.members[: len(survivors)] == survivors
            assert any(self.workers[member.id].holder for member in survivors)

    def crash(self):
        if self.in_flight and self.random.random() < 0.5:
            self.check_write(self.stored, self.in_flight.record)
            self.stored = self.in_flight.record  # It landed, but the controller never heard.
        self.restart()

    def fail_write(self):
        if self.in_flight:
            self.job.write_failed(self.now)
            self.advance()

    def train_most(self):
        for worker in self.active:
            if self.random.random() < 0.8:
                worker.train()

    def misbehave(self):
        worker = self.random.choice(self.active)
        weights = {
            worker.train: 40,
            self.train_most: 80,
            self.behave: 12,
            worker.read_view: 80,
            worker.send: 60,
            self.send_together: 20,
            worker.watch_links: 20,
            worker.reconnect: 30,
            worker.lose_stream: 3,
            worker.stop: 1,
            worker.leave: 0.5,
            self.land: 30,
            self.fail_write: 3,
            self.add_worker: 4,
            self.crash: 0.5,
            lambda: self.wait(self.random.expovariate(10)): 20,
        }
        self.random.choices(list(weights), weights.values())[0]()

    def behave(self):
        for worker in self.active:
            for act in (worker.reconnect, worker.read_view, worker.watch_links, worker.train):
                if worker.active:
                    act()
        self.send_together()
        self.land()
        self.wait(0.2)


def live(seed):
    world = World(seed)
    for _ in range(1200):
        if world.active and not world.stored.outcome:
            world.misbehave()
    for _ in range(40):
        world.behave()
    assert all(number <= world.verdicts.get(during, number) for during, number in world.commits)
    members = [world.workers[member.id] for _, member in records.remaining(world.stored)]
    if not any(worker.active and worker.holder for worker in members):
        # It ends loudly, unless a member that is away may yet return with the state.
        assert world.stored.outcome == pb.ENDED or not all(worker.active for worker in members)
        return "state lost"
    steps = len(world.commits)
    for _ in range(4):
        world.behave()
    assert len(world.commits) > steps
    assert all(worker.active and worker.holder for worker in members)
    assert len(members) == min(len(world.active), MAX_SIZE)
    return "recovered" if world.stored.generation > 2 else "quiet"


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_one_history_through_any_faults_and_progress_once_they_stop(first_seed):
    fates = Counter()
    for seed in range(first_seed, first_seed + 40):
        print("seed", seed)  # Shown on failure; live(seed) replays it.
        fates[live(seed)] += 1
    assert fates["recovered"] >= 30
