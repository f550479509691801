"""Kills, exceptions and hangs at the lines of the loop's body, in one worker and in all."""

import dataclasses

import pytest
import uvloop

from elastic_comm.config import Config
from elastic_comm.tools.chaos.body import lines_of
from elastic_comm.tools.chaos.director import Director
from elastic_comm.tools.chaos.options import Options
from elastic_comm.tools.chaos.schedule import Episode, Fault, Target

IN_STEP, IN_UPDATE = lines_of("a step")[-3], lines_of("the update")[-1]
IN_VALIDATION = lines_of("a validation")[-2]
LONG_TIMEOUTS = {"heartbeat_timeout": 30}
WARY = {"heartbeat_timeout": 2, "progress_timeout": 4}


def play(episodes, settings):
    options = Options(workers=3, step_seconds=0.005, state_bytes=64 << 10, message_bytes=16 << 10)
    director, played = Director(Config(job="lines", **settings), options), []

    async def play_all():
        async with director:
            await director.start_job()
            director.long_lived = None
            for number, episode in enumerate(episodes):
                played.append(
                    await director.play(dataclasses.replace(episode, chance=number * 0.37 % 1))
                )
                if len(director.pool.working) < options.workers:
                    await director.play(Episode(joiner=True))
            await director.finish()

    uvloop.run(play_all())
    log = list(director.processes.log)
    assert not director.audit.findings, "\n".join(log[-150:])
    assert [each.fired for each in played] == [True] * len(episodes)
    return played, log


def test_a_job_outlives_all_its_workers():
    episodes = [
        Episode(Fault.KILL, line=IN_UPDATE, target=Target.ALL),
        Episode(Fault.KILL, "snapshot.midway", target=Target.ALL),
        Episode(Fault.RAISE, line=IN_VALIDATION, target=Target.ALL),
        Episode(Fault.KILL, target=Target.ALL, then="restart.filling", then_all=True),
    ]
    played, _ = play(episodes, LONG_TIMEOUTS)
    assert [each.restarts for each in played] == [1, 1, 1, 2]
    assert played[0].steps_redone >= 1


@pytest.mark.slow
def test_a_last_holder_that_raises_passes_its_newest_whole_state_to_a_spare():
    lines = IN_STEP, IN_UPDATE
    episodes = [Episode(Fault.RAISE, line=line, target=Target.LAST_HOLDER) for line in lines]
    (in_step, in_update), _ = play(episodes, LONG_TIMEOUTS)
    assert (in_step.restarts, in_step.steps_redone, in_update.restarts) == (0, 0, 0)


@pytest.mark.slow
def test_a_worker_that_hangs_is_removed_and_ended_with_its_stack():
    lines = IN_STEP, IN_UPDATE, IN_VALIDATION
    _, log = play([Episode(Fault.HANG, line=line) for line in lines], WARY)
    for line in lines:
        assert any(f"line {line.number} in {line.code.co_name}" in each for each in log)


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("fault", "target"),
    [
        *((fault, Target.MEMBER) for fault in (Fault.KILL, Fault.RAISE, Fault.HANG)),
        *((fault, Target.ALL) for fault in (Fault.KILL, Fault.RAISE)),
        (Fault.RAISE, Target.LAST_HOLDER),
    ],
    ids=lambda value: value.name,
)
def test_at_every_line(fault, target):
    played, _ = play([Episode(fault, line=line, target=target) for line in lines_of()], WARY)
    assert {each.restarts for each in played} == {int(target is Target.ALL)}
