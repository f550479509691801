import dataclasses
import re

import pytest
from support.commands import ROOT

import elastic_comm as ec
from elastic_comm.config import Config
from elastic_comm.security.tokens import configured_tokens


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
    assert Config(port_range="5000 - 5100").port_range == (5000, 5100)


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
        ("PORT_RANGE", "5000", "LOW-HIGH"),
        ("PORT_RANGE", "5100-5000", "lower port first"),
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


SETTINGS = """# Für das Training
job = "größe"
size = 4
controller = ["a:1", "b:2"]
leave-on-sigterm = true
TIMEOUT = 1.5
"""


def test_a_file_comes_after_arguments_and_the_environment(monkeypatch, tmp_path):
    (path := tmp_path / "a.toml").write_text('size = 4\nmin_size = 1\nmax_size = 9\njob = ""')
    monkeypatch.setenv("ELASTIC_COMM_SIZE", "5")
    monkeypatch.setenv("ELASTIC_COMM_MIN_SIZE", "2")
    by_argument = Config.load(path, size=6)
    monkeypatch.setenv("ELASTIC_COMM_CONFIG", str(path))
    assert by_argument == Config.load(size=6) == Config(size=6, min_size=2, max_size=9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding, newline):
    (path := tmp_path / "a.toml").write_text(SETTINGS, encoding, newline=newline)
    assert Config.load(path) == Config(
        job="größe", size=4, controller="a:1,b:2", leave_on_sigterm=True, timeout=1.5
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            b"heartbeat_timout = 1",
            "heartbeat_timout is not a setting; did you mean heartbeat_timeout",
        ),
        (b"size = 2.5", "size=2.5 is not valid"),
        (b"timeout = true", "number of seconds"),
        (b"job = gpt", "line 1"),
        (b"min_size = 1\nmin-size = 2", "min_size is set twice"),
        (b"[controller]\nlisten = 'a:1'", r"not under \[controller\]"),
        ("job = 'größe'".encode("cp1252"), "not UTF-8"),
        ("size = 2".encode("utf-16"), "not UTF-8"),
        ("size = 2".encode("utf-16-le"), "not UTF-8"),
        pytest.param(b"#" * (2 << 20), "larger than", id="huge"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, words):
    path = tmp_path / "a.toml"
    if content:
        path.write_bytes(content)
    with pytest.raises(ec.ConfigError, match=f"{path}.*{words}"):
        ec.init(config=path)


def test_a_path_in_a_file_starts_from_that_file(tmp_path):
    (path := tmp_path / "a.toml").write_text('token_file = "keys/token"\ntls_ca = "/etc/ca.pem"')
    config = Config.load(path)
    assert (config.token_file, config.tls_ca) == (f"{tmp_path}/keys/token", "/etc/ca.pem")


def test_of_two_alternatives_the_one_from_the_higher_place_counts(monkeypatch):
    monkeypatch.setenv("ELASTIC_COMM_ETCD", "http://a:1")
    monkeypatch.setenv("ELASTIC_COMM_TOKEN", "x" * 16)
    assert Config.load(data_dir="/d", token_file="/t") == Config(data_dir="/d", token_file="/t")


def test_no_message_shows_a_token(monkeypatch):
    assert "sesame" not in repr(Config(token="open-sesame-open-sesame"))
    monkeypatch.setenv("ELASTIC_COMM_TOKEN", "open sesame")
    with pytest.raises(ec.ConfigError, match="ELASTIC_COMM_TOKEN is not valid") as refusal:
        Config.load()
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "-----BEGIN\nsesame\n-----END") for name in ("tls_key", "etcd_key", "token_file")),
        ("etcd_password_file", "open\nsesame"),
        ("token_file", "open-sesame-open-sesame"),
        ("etcd", "https://ali:sesame@host:2379"),
    ],
)
def test_no_message_shows_a_secret_that_was_put_in_the_wrong_place(monkeypatch, name, value):
    monkeypatch.setenv(f"ELASTIC_COMM_{name.upper()}", value)
    with pytest.raises(ec.ConfigError) as refusal:
        configured_tokens(Config.load())
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize("service", ["", "_CONTROLLER", "_METRICS"])
def test_the_variables_that_kubernetes_makes_for_a_service_are_no_settings(monkeypatch, service):
    for name, value in {
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "7450",
        "SERVICE_PORT_GRPC": "7450",
        "PORT": "tcp://10.0.0.1:7450",
        "PORT_7450_TCP": "tcp://10.0.0.1:7450",
        "PORT_7450_TCP_ADDR": "10.0.0.1",
    }.items():
        monkeypatch.setenv(f"ELASTIC_COMM{service}_{name}", value)
    assert Config.load() == Config()


def test_the_table_lists_every_setting():
    first_cells = re.findall(
        r"^\| (`.*?) \|", (ROOT / "docs/reference/settings.md").read_text(), re.M
    )
    listed = re.findall(r"`(\w+)`", " ".join(first_cells))
    assert sorted(listed) == sorted(setting.name for setting in dataclasses.fields(Config))
