"""Joins, checkpoints and recoveries of a job with 13 GB of state, at default settings.

    python benchmarks/real_size.py [--only join compile memory checkpoint restart fsdp spare peer]

Three workers share one GPU under `elastic-comm run`, and train the Llama of real_size_worker.py on
12 x 512 tokens a step. Kills come at random moments. The peer is torchrun, which restarts the same
FSDP2 job from `torch.distributed.checkpoint`. It exits with status 1 if it misses a target.
Each kill's figures are printed at once, with a timeline of its recovery.
`--device cpu` runs a small model without a GPU.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
from real_size_job import Job

WORKERS = 3
PLACES = range(WORKERS)
CHECKPOINT_STEPS, PEER_CHECKPOINT_STEPS = 12, 6
SCRATCH_GB = (106 << 20) / 1e9
WARM_UP_SNAPSHOTS, STEADY_STEPS, STEPS_BETWEEN_KILLS = 3, 36, 5
PARTS = ("join", "compile", "memory", "checkpoint", "restart", "fsdp", "spare", "peer")


class Benchmark:
    def __init__(self, options):
        self.options, self.missed = options, False

    def launch(self, *arguments, workers=WORKERS):
        launcher = ["elastic_comm", "run", "-n", str(workers), "--max-restarts", "100"]
        sizes = ["--size", str(WORKERS)] if workers > WORKERS else []
        return self._job([*launcher, *sizes], arguments)

    def torchrun(self, *arguments, workers=WORKERS):
        launcher = ["torch.distributed.run", "--standalone", "--max-restarts", "100"]
        return self._job(
            [*launcher, "--local-addr", "127.0.0.1", "--nproc-per-node", str(workers)], arguments
        )

    def _job(self, launcher, arguments):
        options = self.options
        return Job(
            launcher, [*arguments, "--device", options.device], options.verbose, options.patience
        )

    def show(self, what, values, unit, target=None):
        """A target holds for the worst run."""
        line = f"{what}: {np.median(values):.3g} {unit}"
        if len(values) > 1:
            line += f" ({min(values):.3g} to {max(values):.3g} in {len(values)} runs)"
        if target is not None:
            self.missed |= max(values) > target
            line += f"; <= {target:.3g}: {'met' if max(values) <= target else 'MISSED'}"
        print(line, flush=True)

    def settle(self, job, name, place=0):
        """Returns the usual step, and shows what snapshots add to it once their slots are ready."""

        def steady():
            return [each for each in job.steps(place) if each.snapshots >= WARM_UP_SNAPSHOTS]

        job.until(lambda: len(steady()) > STEADY_STEPS and len(job.standbys) >= WORKERS)
        steps = steady()
        seconds, taken = np.diff([(each.time, each.snapshots) for each in steps], axis=0).T
        usual = np.median(seconds)
        self.show(f"{name}, a step", seconds, "s")
        print(f"{name}, snapshots: {taken.sum():g} in {len(taken)} steps", flush=True)
        if taken.any() and not taken.all():
            extra = np.median(seconds[taken > 0]) - np.median(seconds[taken == 0])
            for count, which in enumerate(("without", "with")):
                self.show(f"{name}, a step {which} one", seconds[(taken > 0) == count], "s")
            self.show(f"{name}, their share", [100 * extra * taken.mean() / usual], "%", 1)
        return usual

    def join(self, *arguments):
        name = "Elastic" + " with torch.compile" * bool(arguments)
        with self.launch("elastic", *arguments) as job:
            usual = self.settle(job, name)
            self.used = job.steps(0)[5].used / WORKERS / 1e9
            rows = [self._replace(job, turn, usual) for turn in range(self.options.repeats)]
        gaps, pauses, wholes = zip(*rows, strict=True)
        self.show(f"{name}, gap at a kill", gaps, "s")
        self.show(f"{name}, pause at a join", pauses, "s", 0.15)
        self.show(f"{name}, from a kill until whole", wholes, "s", None if arguments else 5)

    def _replace(self, job, turn, usual):
        """The pause is all that the steps around the join take beyond a usual step."""
        victim, witness = turn % WORKERS, (turn + 1) % WORKERS
        job.until(lambda: victim in job.standbys)
        killed = kill_in_a_step(job, usual, victim)
        whole = job.first_step_of_newcomer(killed)
        job.more_steps(3, witness)
        after = job.steps(witness, killed)
        after = after[next(at for at, each in enumerate(after) if each.size < WORKERS) :]
        around = [each.time for each in after if abs(each.index - whole.index) <= 2]
        pause = np.maximum(np.diff(around) - usual, 0).sum()
        row = after[0].time - killed, pause, whole.time - killed
        print(
            "  a kill: gap {:.3g} s, pause {:.3g} s, whole after {:.3g} s".format(*row), flush=True
        )
        return row

    def memory(self):
        """All that a process holds on the card, its context included."""
        if not hasattr(self, "used"):
            with self.launch("elastic") as job:
                self.used = job.until(lambda: job.steps(0)[5:])[0].used / WORKERS / 1e9
        with self.torchrun("ddp", workers=1) as job:
            peer = job.until(lambda: job.steps(0)[5:])[0].used / 1e9
        self.show("DDP with gradient_as_bucket_view, memory", [peer], "GB")
        self.show("Elastic, a worker's memory", [self.used], "GB", peer + SCRATCH_GB)

    def checkpoint_and_restart(self, directory):
        saving = ["--checkpoint-dir", directory, "--checkpoint-steps", str(CHECKPOINT_STEPS)]
        only, repeats = self.options.only, self.options.repeats
        with self.launch("elastic", *saving) as job:
            job.until(lambda: job.steps(0))
            imports = max(e.time for e in job.events if e.event == "imported") - job.began
            self.show("A cold start's imports", [imports], "s")
            usual = self.settle(job, "Elastic with checkpoints")
            if "checkpoint" in only:
                saved = set()
                job.until(lambda: saved.update(saved_steps(directory)) or len(saved) >= repeats)
                pauses = [pause_around(job.steps(0), count, usual) for count in sorted(saved)]
                self.show("Pause for a checkpoint", np.array(pauses) * 1e3, "ms", 50)
            if "restart" in only:
                rows = []
                for _ in range(repeats):
                    job.until(lambda: job.standbys >= set(PLACES))
                    rows.append(recover(job, usual, *PLACES))
                self.show_recovery("All workers killed", rows, imports + 8)

    def show_recovery(self, name, rows, seconds_target=None, steps_target=None):
        seconds, redone = zip(*rows, strict=True)
        self.show(f"{name}, until the next commit", seconds, "s", seconds_target)
        self.show(f"{name}, redone", redone, "steps", steps_target)

    def fsdp(self):
        """One job serves both parts, since its start takes as long as three kills."""
        only, repeats = self.options.only, range(self.options.repeats)
        with self.launch("replicas", workers=WORKERS + ("spare" in only)) as job:
            member = job.until(lambda: latest_steps(job, 0))[0].place
            usual = self.settle(job, "One FSDP2 replica", member)
            if "spare" in only:
                rows = [self._lose_shard(job, usual, has_spare=True) for _ in repeats]
                self.show_recovery("One FSDP2 replica and a spare, a kill", rows, 1.5, 3)
            if "spare" in only and "fsdp" in only:
                job.release(job.until(job.ready_spares)[0])
            if "fsdp" in only:
                rows = [self._lose_shard(job, usual, has_spare=False) for _ in repeats]
                self.show_recovery("One FSDP2 replica, a kill", rows, 5, 3)

    def _lose_shard(self, job, usual, *, has_spare):
        """The victim is the member that has trained for the longest, of those with a standby."""
        if has_spare:
            job.until(job.ready_spares)
        now, count = time.monotonic(), STEPS_BETWEEN_KILLS + random.randrange(3)
        job.until(lambda: len(latest_steps(job, now)) >= count * WORKERS)
        members = {each.place: each.pid for each in latest_steps(job, now)}
        victims = job.until(lambda: job.standbys & members.keys())
        by_age = [each.pid for each in latest_steps(job, 0)]
        return recover(job, usual, min(victims, key=lambda place: by_age.index(members[place])))

    def peer(self, directory):
        saving = ["--checkpoint-dir", directory, "--checkpoint-steps", str(PEER_CHECKPOINT_STEPS)]
        with self.torchrun("torchrun", *saving) as job:
            job.until(lambda: list(Path(directory).glob("*/.metadata")))
            steps = job.steps(0)
            usual = np.median(np.diff([each.time for each in steps[:PEER_CHECKPOINT_STEPS]]))
            self.show("torchrun, a step", [usual], "s")
            pause = pause_around(steps, PEER_CHECKPOINT_STEPS, usual)
            self.show("torchrun, pause for async_save", [pause], "s")
            rows = [recover(job, usual, turn % WORKERS) for turn in range(self.options.repeats)]
        self.show_recovery("torchrun, a kill", rows)


def latest_steps(job, after):
    return [each for each in job.events if each.event == "step" and each.time > after]


def saved_steps(directory):
    names = (each.name for each in Path(directory).glob("loop-*-step-*.safetensors"))
    return {int(name.partition("step-")[2][:9]) for name in names}


def pause_around(steps, count, usual):
    """The longest step, beyond a usual one, from just before the checkpoint after `count` steps."""
    times = [each.time for each in steps if count - 2 <= each.index < count + CHECKPOINT_STEPS - 2]
    return max(np.diff(times)) - usual


def kill_in_a_step(job, usual, *places):
    job.more_steps(1, places[0])
    time.sleep(random.uniform(0, usual))
    return job.kill(*places)


def recover(job, usual, *places):
    """The seconds from a kill to the first commit after it, and the commits that were lost."""
    victim, dead_pid = places[0], job.pids[places[0]]
    killed = kill_in_a_step(job, usual, *places)
    first = job.first_step_of_newcomer(killed)
    last = max(each.index for each in job.steps(victim) if each.pid == dead_pid)
    row = first.time - killed, max(last + 1 - first.index, 0)
    print(f"  a kill: the next commit after {row[0]:.2f} s, {row[1]} redone")
    print(*job.timeline(killed, first), sep="\n", flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--patience", type=float, default=120, help="seconds for any one wait")
    parser.add_argument("--verbose", action="store_true", help="show each step and each message")
    options = parser.parse_args()
    benchmark, directory = Benchmark(options), tempfile.mkdtemp()
    parts = {
        ("join",): benchmark.join,
        ("memory",): benchmark.memory,
        ("compile",): lambda: benchmark.join("--compile"),
        ("checkpoint", "restart"): lambda: benchmark.checkpoint_and_restart(directory),
        ("fsdp", "spare"): benchmark.fsdp,
        ("peer",): lambda: benchmark.peer(directory),
    }
    for names, part in parts.items():
        try:
            if set(names) & set(options.only):
                part()
        except RuntimeError:  # The other parts can still be measured.
            traceback.print_exc()
            benchmark.missed = True
        finally:
            shutil.rmtree(directory, ignore_errors=True)
    sys.exit(int(benchmark.missed))


if __name__ == "__main__":
    main()
