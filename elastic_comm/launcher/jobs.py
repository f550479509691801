"""What a launcher knows of the jobs that its workers are in, from them and from the controller."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from elastic_comm.config import Config
from elastic_comm.launcher import client, policy
from elastic_comm.launcher.hangs import HungWorkers
from elastic_comm.launcher.own_run import OwnRun
from elastic_comm.launcher.worker import WorkerProcess
from elastic_comm.membership.launcher_note import Note
from elastic_comm.proto import control_pb2 as pb

LEFTOVER_GRACE_SECONDS = 2.0


class Jobs:
    """Each place is in the launcher's `job`, unless its script names another.

    `workers` has the newest of each place. `on_news` gets the run of `job` whenever more is known.
    """

    def __init__(
        self,
        job: str,
        places: int,
        workers: Mapping[int, WorkerProcess],
        on_news: Callable[[pb.Record], None],
    ) -> None:
        self.of_place = [job] * places
        self.hung: defaultdict[str, HungWorkers] = defaultdict(HungWorkers)
        self._job, self._workers, self._on_news = job, workers, on_news
        self._runs: dict[str, OwnRun] = {}
        self._notes: dict[int, Note] = {}  # Of the workers that run.
        self._places_read: dict[int, tuple[str, str]] = {}
        self._over_since: dict[str, float] = {}
        self.await_run(job, after="")

    def own_run(self, job: str) -> OwnRun:
        return self._runs.setdefault(job, OwnRun(job))

    def run(self, job: str) -> pb.Record:
        return self.own_run(job).record

    def await_run(self, job: str, *, after: str) -> None:
        """This launch's own run is the next one. `after` is the id of the last."""
        self._runs[job] = OwnRun(job)
        self._runs[job].earlier_id = after

    @property
    def launch_ids(self) -> set[str]:
        return {worker.launch_id for worker in self._workers.values()}

    @property
    def workers_needed(self) -> int:
        """0 unless the job waits for a replica to be whole again."""
        return max((note.workers_needed() for note in self._notes.values()), default=0)

    @contextmanager
    def reading(self, place: int, note: Note) -> Iterator[None]:
        """Around the life of that place's worker."""
        self._notes[place] = note
        try:
            yield
            self.read_notes()
        finally:
            del self._notes[place]

    def read_notes(self) -> None:
        for local_rank, note in self._notes.items():
            job, run_id = place = note.place()
            if job and place != self._places_read.get(local_rank):
                self.of_place[local_rank], self._places_read[local_rank] = job, place
                if run_id:
                    self._follow(job, self.own_run(job).note_joined(run_id))
        for job in self._runs.keys() - {self._job, *self.of_place}:
            del self._runs[job]
            self.hung.pop(job, None)
            self._over_since.pop(job, None)

    def note_reply(self, job: str, reply: pb.ExitReply) -> None:
        self._follow(job, self.own_run(job).note_reply(reply))

    async def refresh(self, config: Config, *, has_restarted: bool) -> pb.JobStatus | None:
        """Asks for `config.job`. None where the controller was not reached."""
        name = config.job
        running = [each.launch_id for each in self._workers.values() if each.status is None]
        restarting = has_restarted and not self.run(name).generation
        try:
            job = await client.job_status(
                config, running, self.hung[name].idle_seconds, restarting=restarting
            )
        except ConnectionError:
            return None
        has_ours = bool({member.launch_id for member in job.record.members} & self.launch_ids)
        self._follow(name, self.own_run(name).note(job.record, has_our_worker=has_ours))
        return job

    def _follow(self, job: str, is_news: bool) -> None:
        if is_news and job == self._job:
            self._on_news(self.run(job))

    def leftovers(self, job: str) -> list[WorkerProcess]:
        """The workers that have outlasted its training for a while, and have nothing to finish."""
        now, run = time.monotonic(), self.run(job)
        if not policy.is_over(run):
            self._over_since.pop(job, None)
            return []
        if now - self._over_since.setdefault(job, now) < LEFTOVER_GRACE_SECONDS:
            return []
        self.read_notes()
        return [
            worker
            for place, worker in self._workers.items()
            if worker.status is None and not worker.terminating and self.of_place[place] == job
            if policy.is_leftover(run, worker.launch_id, worker.frozen)
        ]
