"""Faults that chaos found."""

import sys
from pathlib import Path

import pytest
import uvloop

from elastic_comm.config import Config
from elastic_comm.tools.chaos.body import lines_of
from elastic_comm.tools.chaos.director import Director
from elastic_comm.tools.chaos.options import Options
from elastic_comm.tools.chaos.phases import PHASES
from elastic_comm.tools.chaos.schedule import Episode, Fault, Target


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_joiner_that_dies_before_it_dials_is_not_left_to_the_heartbeat(transport):
    config = Config(job="undialled", transports=(transport,), heartbeat_timeout=600)
    director = Director(config, Options(workers=2, state_bytes=4096))
    director.wait_timeout = 30

    async def play():
        async with director:
            await director.start_job()
            await director.play(Episode.at(PHASES["init.admitted"], Fault.KILL))

    uvloop.run(play())
    assert not director.audit.findings
    assert [played.fired for played in director.played] == [True]


def play(episode, slowness=None, workers=2):
    fork_server = slowness and [
        sys.executable,
        str(Path(__file__).with_name("saboteur.py")),
        slowness,
    ]
    config = Config(job="findings", heartbeat_timeout=60)
    director = Director(
        config, Options(workers=workers, state_bytes=4096), fork_server=fork_server or ()
    )

    async def found_and_play():
        async with director:
            await director.start_job()
            await director.play(episode)

    uvloop.run(found_and_play())
    assert not director.audit.findings
    return director.played[0]


@pytest.mark.slow
def test_a_worker_that_leaves_blames_nobody():
    assert play(Episode(Fault.LEAVE, chance=0.9), "slow_news", workers=4).fired


def test_a_spare_knows_its_step_though_the_holder_dies_at_the_end_of_the_hand_over():
    assert play(Episode.at(PHASES["handover.holder_done"], Fault.KILL)).faults == 2


def test_a_second_spare_gets_the_state_when_the_first_dies_in_the_hand_over():
    played = play(Episode.at(PHASES["handover.spare_midway"], Fault.KILL))
    assert (played.faults, played.restarts) == (2, 0)


@pytest.mark.slow
def test_a_last_holder_on_a_busy_host_does_not_stop_its_own_hand_over():
    episode = Episode(Fault.RAISE, line=lines_of("a step")[0], target=Target.LAST_HOLDER)
    assert play(episode, "slow_adoption").restarts == 0
