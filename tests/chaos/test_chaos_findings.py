"""Faults that chaos found."""

import sys
from pathlib import Path

import pytest
import uvloop

from elastic_comm.chaos.director import Director
from elastic_comm.chaos.options import Options
from elastic_comm.chaos.phases import PHASES
from elastic_comm.chaos.schedule import Episode, Fault
from elastic_comm.config import Config


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_joiner_that_dies_before_it_dials_is_not_left_to_the_heartbeat(transport):
    config = Config(job="undialled", transports=(transport,), heartbeat_timeout=600)
    director = Director(config, Options(workers=2, state_bytes=4096))
    director.patience = 30

    async def play():
        async with director:
            await director.found()
            await director.play(Episode.at(PHASES["init.admitted"], Fault.KILL))

    uvloop.run(play())
    assert not director.audit.findings
    assert [played.fired for played in director.played] == [True]


def test_a_worker_that_leaves_blames_nobody():
    nursery = [sys.executable, str(Path(__file__).with_name("saboteur.py")), "slow_news"]
    config = Config(job="leaving", heartbeat_timeout=60)
    director = Director(config, Options(state_bytes=4096), nursery=nursery)

    async def play():
        async with director:
            await director.found()
            await director.play(Episode(Fault.LEAVE, chance=0.9))

    uvloop.run(play())
    assert not director.audit.findings
    assert len(director.played) == 1


def test_a_spare_knows_its_step_though_the_holder_dies_at_the_end_of_the_hand_over():
    director = Director(Config(job="spare", heartbeat_timeout=60), Options(workers=2))

    async def play():
        async with director:
            await director.found()
            await director.play(Episode.at(PHASES["handover.holder_done"], Fault.KILL))

    uvloop.run(play())
    assert not director.audit.findings
    assert [played.faults for played in director.played] == [2]
