import pytest

import elastic_comm as ec
from elastic_comm.config import Config


def test_arguments_beat_config_which_beats_the_environment(monkeypatch):
    for name, value in {"SIZE": " 4\r", "JOB": "env", "MIN_SIZE": "2", "MAX_SIZE": ""}.items():
        monkeypatch.setenv(f"ELASTIC_COMM_{name}", value)
    for given in (Config(job="config", size=5), {"job": "config", "size": 5}):
        config = Config.load(given, size=6, job=None)
        assert (config.size, config.job, config.min_size, config.max_size) == (6, "config", 2, None)


def test_lists_are_read_as_people_type_them():
    config = Config(controller="a:1, [::1]:2,", transports="TCP, shm", algo="Two-Shot")
    assert (config.controller, config.transports) == ("a:1,[::1]:2", ("shm", "tcp"))
    assert config.algo == "two_shot"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("HEARTBEAT_TIMOUT", "2", "did you mean ELASTIC_COMM_HEARTBEAT_TIMEOUT"),
        ("HEARTBEAT_TIMEOUT", "2s", "number of seconds"),
        ("HEARTBEAT_TIMEOUT", "nan", "number of seconds"),
        ("TIMEOUT", "-1", "above 0"),
        ("SIZE", "0", "whole number"),
        ("SIZE", "2.5", "whole number"),
        ("SIZE", "2", "needs a controller"),
        ("CONTROLLER", "localhost", "HOST:PORT"),
        ("CONTROLLER", "http://localhost:1", "HOST:PORT"),
        ("CONTROLLER", "localhost:99999", "HOST:PORT"),
        ("TRANSPORTS", "shm,udp", "'udp' is not one of"),
        ("TRANSPORTS", "cuda", "shm or tcp"),
        ("METRICS_PORT", "70000", "65535"),
        ("JOB", "a\nb", "printable"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, name, value, words):
    monkeypatch.setenv(f"ELASTIC_COMM_{name}", value)
    with pytest.raises(ec.ConfigError, match=words):
        ec.init()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"size": 2, "min_size": 3}, r"min_size \(3\) is above size \(2\)"),
        ({"size": 2, "max_size": 1}, r"size \(2\) is above max_size \(1\)"),
        ({"config": {"sizes": 2}}, "did you mean size"),
        ({"device": "tpu"}, "device='tpu'"),
    ],
)
def test_a_bad_argument_is_named(arguments, words):
    with pytest.raises(ec.ConfigError, match=words):
        ec.init(**arguments)
