"""A job's status and health as plain data, which `status --json` prints and the displays draw."""

from typing import Any

from elastic_comm.proto import control_pb2 as pb
from elastic_comm.proto import telemetry_pb2 as tpb

Summary = dict[str, Any]

_TIMES = {
    "step_seconds": "step_seconds",
    "compute_seconds": "mean_compute_seconds",
    "waiting_seconds": "waiting_seconds",
    "transfer_seconds": "transfer_seconds",
    "late_seconds": "late_seconds",
}


def summarise(job: pb.JobStatus, health: tpb.JobHealth) -> Summary:
    record = job.record
    gathering = record.outcome == pb.RUNNING and record.generation == 0
    if gathering:
        health = tpb.JobHealth()  # It is that of the run before.
    healths = {each.member: each for each in health.members}
    members = [_member(each, healths.get(each.member.id)) for each in job.members]
    return {
        "job": record.job,
        "run_id": record.run_id,
        "state": "gathering" if gathering else pb.Outcome.Name(record.outcome).lower(),
        "detail": record.outcome_detail,
        "generation": record.generation,
        "size": sum(each.HasField("rank") for each in job.members),
        "initial_size": record.spec.size,
        "min_size": record.spec.min_size,
        "max_size": record.spec.max_size or None,
        "steps": max(
            (at.loop, at.steps)
            for at in [record.decided.position, *(each.position for each in job.members)]
        )[1],
        "fault": job.fault.detail if job.HasField("fault") else None,
        "members": members,
        "stragglers": [each["rank"] for each in members if each["straggler"]],
        "slow_links": [_link(each) for each in health.slow_links],
        "stalls": [_stall(each) for each in health.stalls],
        "departures": [_departure(each) for each in record.departures],
        "events": [
            {"time": each.time or None, "kind": each.kind, "detail": each.detail}
            for each in health.events
        ],
    }


def _member(status: pb.MemberStatus, health: tpb.MemberHealth | None) -> Summary:
    health = health or tpb.MemberHealth()
    interval = health.window if health.HasField("window") else None
    return {
        "id": status.member.id,
        "rank": status.rank if status.HasField("rank") else None,
        "state": pb.MemberStatus.State.Name(status.state).lower(),
        "host": status.member.host,
        "pid": status.member.pid,
        "local_rank": status.member.local_rank,
        "holder": status.holder,
        "loop": status.position.loop,
        "steps": status.position.steps,
        **{
            name: round(getattr(interval, field), 6) if interval else None
            for name, field in _TIMES.items()
        },
        "score": round(health.score, 3) if health.HasField("score") else None,
        "straggler": health.straggler,
    }


def _link(link: tpb.SlowLink) -> Summary:
    return {
        "source_rank": link.source.rank,
        "source_host": link.source.host,
        "rank": link.target.rank,
        "host": link.target.host,
        "bytes_per_second": round(link.bytes_per_second),
        "seconds": round(link.seconds, 6),
    }


def _stall(stall: tpb.Stall) -> Summary:
    return {
        "call": stall.call,
        "number": stall.number,
        "seconds": round(stall.seconds, 1),
        "waiting": stall.waiting,
        "missing": list(stall.missing),
        "culprits": list(stall.culprits),
        "detail": stall.detail,
    }


def _departure(departure: pb.Departure) -> Summary:
    return {
        "id": departure.member.id,
        "host": departure.member.host,
        "generation": departure.generation,
        "reason": pb.Departure.Reason.Name(departure.reason).lower(),
        "detail": departure.detail,
    }
