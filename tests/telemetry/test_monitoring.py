"""The files in deploy/monitoring, against a real Prometheus."""

import contextlib
import json
import re
import runpy
import subprocess
import urllib.parse

import pytest
import yaml
from support.commands import ROOT
from support.services import ControllerProcess, Etcd, free_port, http_get, require_program
from support.watched import train
from support.workers import LONG_TIMEOUTS, Job, until

MONITORING = ROOT / "deploy" / "monitoring"
DASHBOARD = MONITORING / "grafana" / "dashboards" / "elastic-comm.json"


def promtool(*arguments, text=None):
    program = require_program("promtool", "apt-get install prometheus")
    result = subprocess.run(
        [program, *arguments], input=text, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0, result.stdout + result.stderr


def load(name):
    return yaml.safe_load((MONITORING / name).read_text())


def test_the_rules_pass_their_tests_and_each_has_a_runbook():
    promtool("test", "rules", MONITORING / "alerts_test.yml")
    promtool("check", "config", MONITORING / "prometheus.yml", ROOT / "deploy" / "prometheus.yml")
    checks = [
        check for test in load("alerts_test.yml")["tests"] for check in test["alert_rule_test"]
    ]
    manual = (ROOT / "docs/operations/diagnosis.md").read_text()
    for rule in (rule for group in load("alerts.yml")["groups"] for rule in group["rules"]):
        outcomes = {"exp_alerts" in each for each in checks if each["alertname"] == rule["alert"]}
        assert outcomes == {False, True}
        assert rule["annotations"]["runbook"] and f"`{rule['alert']}`" in manual


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # Which older Grafanas cannot read.
def test_the_dashboard_is_what_its_code_builds():
    assert runpy.run_path(MONITORING / "dashboard.py")["build"]() == DASHBOARD.read_text()


def test_the_compose_file_names_files_that_exist():
    services = load("compose.yml")["services"]
    assert set(services) == {"etcd", "controller", "worker", "prometheus", "grafana"}
    mounts = [each for service in services.values() for each in service.get("volumes", ())]
    paths = [MONITORING / each.split(":")[0] for each in mounts if each.startswith(".")]
    builds = [service["build"] for service in services.values() if "build" in service]
    paths += [MONITORING / build["context"] / build["dockerfile"] for build in builds]
    assert len(paths) == 6 and [path for path in paths if not path.exists()] == []


@contextlib.contextmanager
def prometheus(directory, controller):
    """With the shipped settings and rules, but quicker. Yields a function that asks it."""
    program = require_program("prometheus", "apt-get install prometheus")
    settings = (MONITORING / "prometheus.yml").read_text().replace(": 5s", ": 500ms")
    settings = settings.replace("controller:7451", controller.metrics_address)
    settings = settings.replace("- alerts.yml", f"- {MONITORING / 'alerts.yml'}")
    (directory / "prometheus.yml").write_text(settings)
    address = f"127.0.0.1:{free_port()}"
    flags = f"--config.file={directory}/prometheus.yml", f"--storage.tsdb.path={directory}/data"

    def ask(query):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        return json.loads(http_get(url))["data"]["result"]

    def is_up():
        with contextlib.suppress(OSError):
            return ask("1")

    with subprocess.Popen([program, *flags, f"--web.listen-address={address}"]) as process:
        try:
            until(is_up, "Prometheus")
            yield ask
        finally:
            process.kill()


@pytest.mark.slow
def test_prometheus_names_the_slow_rank_and_the_lost_one(tmp_path, dials):
    def firing():
        alerts = (each["metric"] for each in ask('ALERTS{alertstate="firing"}'))
        return {(each["alertname"], each.get("rank"), each.get("host")) for each in alerts}

    dials["factor"][1] = 3
    with (
        Etcd(tmp_path) as etcd,
        ControllerProcess(
            "--etcd", etcd.url, "--metrics-port", 0, "--heartbeat-timeout", 20
        ) as controller,
        prometheus(tmp_path, controller) as ask,
        Job(controller.address, **LONG_TIMEOUTS) as job,
    ):
        workers = []
        for host in "abcd":
            workers.append(job.start(train, dials.filename, 0.02, 1 << 16, size=4, host=host))
            until(lambda: len(controller.status(job.name).members) == len(workers))
        until(lambda: len(ask("elastic_comm_step_seconds_count > 10")) == 4, "four targets")
        workers[3].kill()
        until(lambda: len(firing()) >= 2, "two alerts")
        assert firing() == {("ElasticCommStraggler", "1", "b"), ("ElasticCommMemberLost", "3", "d")}
        until(lambda: len(ask("elastic_comm_member_info")) == 3, "the lost member's series to go")

        board, answers = json.loads(DASHBOARD.read_text()), {}
        for panel in board["panels"]:
            for target in panel.get("targets", ()):
                query = target["expr"].replace("$training_job", job.name)
                answer = answers[panel["title"]] = ask(query.replace("$__rate_interval", "5s"))
                assert any(each["value"][1] != "NaN" for each in answer), target["expr"]
                for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
                    assert any(label in each["metric"] for each in answer), target["expr"]
        latest = max(answers["Arrives late by"], key=lambda each: float(each["value"][1]))
        assert latest["metric"]["rank"] == "1"
        assert sorted(each["metric"]["host"] for each in answers["Who is at fault"]) == ["b", "d"]

        manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
        worker = controller.status(job.name).members[0].member
        for address in (controller.metrics_address, worker.metrics_address):
            text = http_get(f"http://{address}/metrics")
            promtool("check", "metrics", text=text)
            names = re.findall(r"^# TYPE elastic_comm_(\w+)", text, re.M)
            assert [n for n in names if not n.endswith("_created") and f"{n}`" not in manual] == []
