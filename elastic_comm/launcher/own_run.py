"""Which run is a launch's own. A job's name is used again and again, so not every run is."""

from elastic_comm.proto import control_pb2 as pb


class OwnRun:
    """Each method says whether it has learned something of that run."""

    def __init__(self, job: str) -> None:
        self.record = pb.Record(job=job)  # All that is known of it.
        # Of the job's last run before this launch. None where the launcher could not look in time.
        self.earlier_id: str | None = None

    def note_joined(self, run_id: str) -> bool:
        """A worker says that it got into this run."""
        known = self.record
        is_known = run_id == known.run_id and known.generation > 0
        if is_known or any(past.run_id == run_id for past in known.past_runs):
            return False
        return self.note(pb.Record(job=known.job, run_id=run_id, generation=1), has_our_worker=True)

    def note_reply(self, reply: pb.ExitReply) -> bool:
        run = pb.Record(job=self.record.job, run_id=reply.run_id)
        if reply.run_id == self.record.run_id:
            run.CopyFrom(self.record)
        run.generation = max(run.generation, 1)
        run.outcome, run.outcome_detail = reply.outcome, reply.outcome_detail
        return self.note(run, has_our_worker=bool(reply.reason))

    def note(self, run: pb.Record, has_our_worker: bool) -> bool:
        known = self.record
        if not run.run_id:
            return False
        if run.run_id == known.run_id:
            # An answer may be overtaken by a worker's word that the run has begun.
            is_stale = known.outcome != pb.RUNNING or (known.generation and not run.generation)
            is_news = run.outcome != pb.RUNNING or not is_stale
        else:
            is_first = not known.generation and self.earlier_id not in (None, run.run_id)
            is_news = has_our_worker or is_first
        if is_news:
            self.record = run
            return True
        # The next run may have begun before this launcher heard how its own ended.
        for past in run.past_runs:
            if past.run_id == known.run_id and known.outcome in (pb.RUNNING, pb.FINISHING):
                known.outcome, known.outcome_detail = past.outcome, past.detail
                return True
        return False
