"""Turns what a job's streams are owed into views and endings."""

from elastic_comm.controller.machine import records
from elastic_comm.controller.machine.actions import Action, Announce, PendingView, SendView
from elastic_comm.controller.machine.run import Run
from elastic_comm.controller.machine.workers import Streams, WorkerInfo
from elastic_comm.proto import control_pb2 as pb


def take_messages(
    streams: Streams, job: str, stored: pb.Record | None, run: Run | None
) -> list[Action]:
    """Afterwards the streams are owed nothing."""

    def view_of(worker: WorkerInfo) -> PendingView | None:
        if run and run.has(worker):
            return run.view(worker)
        record = records.past_record(stored, worker.run_id)
        return None if record is None else PendingView(record, local_rank=worker.local_rank)

    announcements = _announcements(streams, run) if streams.outdated_runs else []
    messages: list[Action] = [
        SendView(worker.stream, view_of(worker) or _view_of_unknown_run(job, worker))
        for worker in streams.outdated
        if worker.stream is not None
    ]
    for worker, close in streams.closed:
        if close.refusal is None and (view := view_of(worker)):
            messages.append(SendView(close.stream, view))
        messages.append(close)
    streams.outdated, streams.closed = {}, []
    return messages + announcements


def _announcements(streams: Streams, run: Run | None) -> list[Action]:
    """One action for all members. Others of an outdated run become outdated one by one."""
    runs, streams.outdated_runs = {*streams.outdated_runs, ""}, set()
    if run is None or run.record.run_id not in runs:
        streams.refresh(each for each in streams.by_number.values() if each.run_id in runs)
        return []
    members, group = streams.by_number.copy(), run.group
    if len(members) > len(group.presence.connected):
        others = {number: each for number, each in members.items() if each.group is not group}
        streams.refresh(each for each in others.values() if each.run_id in runs)
        for number in others:
            del members[number]
    return [Announce(list(members), run.view())]


def _view_of_unknown_run(job: str, worker: WorkerInfo) -> PendingView:
    detail = "the controller has no record of this run"
    unknown = pb.PastRun(run_id=worker.run_id, outcome=pb.ENDED, detail=detail)
    return PendingView(records.outcome_only(job, unknown), local_rank=worker.local_rank)
