"""Times the controller's state machine alone over one change in a large group.

    python benchmarks/controller_machine.py [--members 8192,32768] [--batch 256]

A change runs from the news of a death until the next generation is announced: the fault's
announcement, a report from every survivor, the new record, and its adoption once stored. The
survivors' next routine reports, of the new generation, are timed apart. Reports arrive in
batches, as from one turn of the event loop, in random order and from two different steps. Parsing,
encoding and the store are outside the machine, and are not timed.
"""

import argparse
import random
import statistics
import time
import uuid

from elastic_comm.controller.machine.actions import Write
from elastic_comm.controller.machine.job import Job
from elastic_comm.controller.machine.presence import Heartbeat
from elastic_comm.controller.rpc.wire import parse_shared
from elastic_comm.proto import control_pb2 as pb

NOW = 1e9
RANKS_PER_HOST = 8


def member(index: int) -> pb.Member:
    """As large as a real worker's."""
    host, name = index // RANKS_PER_HOST, uuid.uuid4().hex[:12]
    address = f"10.1.{host // 256}.{host % 256}"
    return pb.Member(
        id=name,
        host=f"gpu-node-{host:05}",
        pid=1000 + index,
        local_rank=index % RANKS_PER_HOST,
        launch_id=uuid.uuid4().hex[:12],
        memory_domain=uuid.uuid5(uuid.NAMESPACE_DNS, address).hex,
        unix_socket=f"elastic-comm-{name}",
        tcp_address=f"{address}:{random.randrange(32768, 61000)}",
        metrics_address=f"{address}:{random.randrange(32768, 61000)}",
        cores=128,
    )


def news(generation: int, step: int, shrink: bool, dead: str = "") -> pb.Report:
    """A brief report."""
    position = pb.Position(steps=step)
    report = pb.Report(generation=generation, holder=True, in_steps=True, position=position)
    if shrink:
        report.intent = pb.Report.SHRINK
        report.cast.CopyFrom(pb.Vote(number=step + 1, position=pb.Position(steps=step + 1)))
        report.decided.CopyFrom(pb.Vote(number=step, position=position))
    if dead:
        report.sightings.add(member=dead, kind=pb.Sighting.DEAD)
    return report


class Group:
    def __init__(self, size: int, batch: int) -> None:
        self.job = Job("job", None, Heartbeat(2.0), lambda: "run", NOW)
        self.batch = batch
        self.members = {stream: member(stream) for stream in range(size)}
        for stream, each in self.members.items():
            self.job.attach(stream, pb.Report(job="job", member=each, spec={"size": size}), NOW)
        self.advance()
        self.hear(self.batches(1, shrink=False))

    def advance(self) -> None:
        while any(isinstance(action, Write) for action in self.job.advance(NOW)):
            self.job.written(NOW)

    def batches(self, generation: int, shrink: bool) -> list[dict[int, pb.Report]]:
        steps = (100 * generation, 100 * generation + 1)
        kinds = [news(generation, step, shrink).SerializeToString() for step in steps]
        streams = random.sample(list(self.members), len(self.members))
        return [
            {each: parse_shared(random.choice(kinds)) for each in streams[n : n + self.batch]}
            for n in range(0, len(streams), self.batch)
        ]

    def hear(self, batches: list[dict[int, pb.Report]]) -> float:
        began = time.perf_counter()
        for batch in batches:
            self.job.reports(batch, NOW)
            self.advance()
        return time.perf_counter() - began

    def lose_one(self) -> tuple[float, float]:
        generation = self.job.stored.generation
        stream = random.choice(list(self.members))
        dead = self.members.pop(stream).id
        # Its neighbours on the host see the death, and each says so in a report of its own.
        witnesses = random.sample(list(self.members), RANKS_PER_HOST - 1)
        sightings = [{each: news(generation, 100 * generation, True, dead)} for each in witnesses]
        batches = self.batches(generation, shrink=True)
        for batch in batches:
            for each in witnesses:
                batch.pop(each, None)
        change = self.hear(sightings + batches)
        self.job.disconnect(stream, NOW)
        record = self.job.stored
        assert (record.generation, record.decided.number) == (generation + 1, 100 * generation + 1)
        assert [each.id for each in record.members] == [each.id for each in self.members.values()]
        return change, self.hear(self.batches(generation + 1, shrink=False))


def spread(seconds: list[float]) -> str:
    low, middle, high = (1e3 * each(seconds) for each in (min, statistics.median, max))
    return f"{middle:.1f} ({low:.1f} to {high:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--members", default="2048,8192,32768")
    parser.add_argument("--batch", type=int, default=256, help="reports in one turn of the loop")
    parser.add_argument("--deaths", type=int, default=9)
    options = parser.parse_args()
    print("| Members | Change, ms | Routine reports, ms |\n|---|---|---|")
    for size in map(int, options.members.split(",")):
        group = Group(size, options.batch)
        changes, routine = zip(*(group.lose_one() for _ in range(options.deaths)), strict=True)
        print(f"| {size:,} | {spread(changes)} | {spread(routine)} |", flush=True)


if __name__ == "__main__":
    main()
