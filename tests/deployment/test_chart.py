"""Installs the charts into a real kube-apiserver, and runs the pods that it admits."""

import base64
import json
import signal
import sys
import tomllib
from pathlib import Path

import pytest
from support.commands import ROOT

from elastic_comm.config import Config

yaml = pytest.importorskip("yaml")
pytest.importorskip("cryptography")

from api_server import Refused, core, running_cluster  # noqa: E402
from node import Node  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]

HERE = Path(__file__).parent
CHART, JOB_CHART = (ROOT / "deploy" / "helm" / name for name in ("elastic-comm", "training-job"))
KINDS = "deployments,statefulsets,jobs,services,secrets,configmaps,networkpolicies"
# Two cores carry a whole cluster here.
LONG_TIMEOUTS = {"heartbeat_timeout": 6}


def custom_resource(kind):
    """The Prometheus Operator's name for it, without its schema."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, authority):
    with running_cluster(tmp_path_factory.mktemp("cluster"), authority) as cluster:
        for kind in ("PodMonitor", "PrometheusRule"):
            cluster.create(custom_resource(kind))
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        names = ("elastic-comm", "team", "other")
        cluster.create(*(core("Namespace", name=name, labels=labels) for name in names))
        cluster.helm("install", "elastic-comm", "elastic-comm", CHART, {"settings": LONG_TIMEOUTS})
        yield cluster


@pytest.fixture(scope="module")
def installed(cluster):
    return cluster.objects("elastic-comm", f"{KINDS},podmonitors,prometheusrules")


def start_replicas(cluster, node, objects, component, count):
    admitted = cluster.pods("elastic-comm", f"app.kubernetes.io/component={component}", count)
    pods = [node.add(manifest, objects) for manifest in admitted]
    for pod in pods:
        pod.start()
    return pods


def await_etcd(member):
    probe = member.container["readinessProbe"]["httpGet"]
    member.exec(
        sys.executable, HERE / "probe.py", f"http://{member.address}:{probe['port']}{probe['path']}"
    )


def leads(controller):
    """Waits until the pod's own probes pass."""
    probes = [controller.container[f"{kind}Probe"]["grpc"] for kind in ("readiness", "liveness")]
    [port] = {probe["port"] for probe in probes}
    services = [probe["service"] for probe in probes]
    address = f"{controller.address}:{port}"
    answers = controller.exec(sys.executable, HERE / "probe.py", address, *services, "leader")
    assert answers.split()[:2] == ["True", "True"]
    return answers.split()[2] == "True"


def test_a_job_trains_through_a_kill_and_follows_its_number_of_pods(cluster, installed, tmp_path):
    values = {
        "script": [str(HERE / "pod_training.py"), str(tmp_path / "stop")],
        "env": {"ELASTIC_COMM_HEARTBEAT_TIMEOUT": LONG_TIMEOUTS["heartbeat_timeout"]},
        "pods": 3,
        "group": {"startPods": 2, "minPods": 1, "maxPods": 2},
        "workersPerPod": 1,
    }

    started = set()

    def job_pods(count):
        admitted = cluster.pods("team", "elastic-comm/job=gpt", count)
        return {manifest["metadata"]["name"]: manifest for manifest in admitted}

    def start_one_of(count):
        name, manifest = next(each for each in job_pods(count).items() if each[0] not in started)
        started.add(name)
        pod = node.add(manifest, team)
        pod.start()
        cluster.report("team", name, "Running")
        return pod

    def scale(pods):
        cluster.helm("upgrade", "team", "gpt", JOB_CHART, values | {"pods": pods})

    with Node(tmp_path) as node:
        await_etcd(start_replicas(cluster, node, installed, "etcd", 3)[0])
        controllers = start_replicas(cluster, node, installed, "controller", 2)
        standby, leader = sorted(controllers, key=leads)
        files = {
            "token": standby.exec("elastic-comm", "token", "--job", "gpt"),
            "ca.crt": standby.exec("cat", "/run/elastic-comm/tls/ca.crt"),
        }
        cluster.create(core("Secret", name="gpt", namespace="team") | {"stringData": files})
        cluster.helm("install", "team", "gpt", JOB_CHART, values)
        team = cluster.objects("team", KINDS)

        victim, survivor = start_one_of(3), start_one_of(3)
        survivor.main.expect("trains with 2")
        spare = start_one_of(3)
        spare.main.expect("has called init")
        victim.kill()
        leader.kill()
        spare.main.expect("trains with 2")
        cluster.report("team", victim.name, "Failed")
        assert len(job_pods(3).keys() - started) == 1  # The Job has replaced it.

        scale(1)
        kept = job_pods(1)
        leaver, stayer = sorted((survivor, spare), key=lambda pod: pod.name in kept)
        alone = len(stayer.main.find("trains with 1"))
        leaver.main.process.send_signal(signal.SIGTERM)
        assert leaver.main.wait() != 0, "a pod that succeeds would end the Job"
        stayer.main.expect("trains with 1", alone + 1)
        scale(3)
        joiner = start_one_of(3)
        joiner.main.expect("trains with 2")
        [job] = json.loads(standby.exec("elastic-comm", "status", "--json"))["jobs"]
        assert job["departures"][-1]["reason"] == "left"

        (tmp_path / "stop").touch()
        assert (stayer.main.wait(), joiner.main.wait()) == (0, 0)
        [(samples, total)] = stayer.main.find(r"added (\d+) samples up to (\d+)")
        assert int(total) == sum(range(int(samples))) > 0
        assert f"added {samples} samples up to {total}" in joiner.main.output

        latecomer = start_one_of(3)
        assert latecomer.main.wait() == 0 and "has called init" not in latecomer.main.output
        for pod in (stayer, joiner, latecomer):
            cluster.report("team", pod.name, "Succeeded")
        cluster.run("kubectl", "wait", "-n", "team", "job/gpt", "--for=condition=Complete")

        own_token = base64.b64decode(installed["Secret", "elastic-comm-token"]["data"]["token"])
        for pod in (*controllers, victim, survivor, spare, joiner):
            shown = pod.main.output + json.dumps(pod.container)
            assert own_token.decode() not in shown and files["token"].strip() not in shown


def test_the_namespace_does_refuse_a_pod_that_is_not_restricted(cluster, installed):
    spec = installed["Deployment", "elastic-comm"]["spec"]["template"]["spec"]
    containers = [spec["containers"][0] | {"securityContext": {}}]
    pod = core("Pod", name="open", namespace="other") | {"spec": spec | {"containers": containers}}
    with pytest.raises(Refused, match='violates PodSecurity "restricted'):
        cluster.create(pod)


def test_an_upgrade_keeps_the_secrets_and_rolls_out_new_settings(cluster, installed):
    settings = LONG_TIMEOUTS | {"retention": 10**6}
    cluster.helm("upgrade", "elastic-comm", "elastic-comm", CHART, {"settings": settings})
    upgraded = cluster.objects("elastic-comm", KINDS)
    for name in ("token", "tls", "etcd"):
        key = "Secret", f"elastic-comm-{name}"
        assert upgraded[key]["data"] == installed[key]["data"]
    before, after = (each["Deployment", "elastic-comm"]["spec"] for each in (installed, upgraded))
    assert before["template"] != after["template"]
    text = upgraded["ConfigMap", "elastic-comm"]["data"]["controller.toml"]
    assert Config(**tomllib.loads(text)).retention == 10**6


def test_the_chart_ships_the_alert_rules_and_the_dashboard(installed):
    source = ROOT / "deploy" / "monitoring"
    rules = yaml.safe_load((source / "alerts.yml").read_text())
    assert installed["PrometheusRule", "elastic-comm"]["spec"] == rules
    shipped = installed["ConfigMap", "elastic-comm-dashboard"]["data"]["elastic-comm.json"]
    assert shipped == (source / "grafana" / "dashboards" / "elastic-comm.json").read_text()


def test_an_existing_etcd_and_existing_secrets_with_mutual_tls(cluster):
    etcd = {"endpoints": ["https://a:2379"], "tlsSecret": "e", "user": "u", "passwordSecret": "p"}
    values = {
        "etcd": etcd,
        "token": {"existingSecret": "t"},
        "tls": {"existingSecret": "c", "mutual": True},
    }
    cluster.helm("install", "other", "x", CHART, values)
    cluster.helm("install", "other", "7", JOB_CHART, {"tls": {"mutual": True}})
    objects = cluster.objects("other", KINDS)
    assert not any(name.startswith("x-elastic-comm-") for kind, name in objects if kind == "Secret")
    assert "StatefulSet" not in {kind for kind, _ in objects}

    pod = cluster.pods("other", "app.kubernetes.io/component=controller", 2)[0]["spec"]
    secrets = {each["name"]: each["secret"]["secretName"] for each in pod["volumes"][1:]}
    assert secrets == {"token": "t", "tls": "c", "etcd": "e", "etcd-password": "p"}
    settings = tomllib.loads(objects["ConfigMap", "x-elastic-comm"]["data"]["controller.toml"])
    assert Config(**settings).etcd == ("https://a:2379",)
    for name in ("token_file", "tls_ca", "etcd_cert", "etcd_password_file"):
        assert Path(settings[name]).parent.name in secrets

    [workers] = cluster.pods("other", "elastic-comm/job=7", 5)[0]["spec"]["containers"]
    assert workers["resources"]["limits"] == {"nvidia.com/gpu": "8", "rdma/hca": "1"}
    assert "ELASTIC_COMM_TLS_KEY" in {each["name"] for each in workers["env"]}


@pytest.mark.parametrize(
    ("chart", "values", "words"),
    [
        (CHART, {"replica": 3}, "replica"),
        (CHART, {"tls": {"mutual": True}}, "existingSecret"),
        (JOB_CHART, {"pods": 1}, "never start"),
    ],
)
def test_bad_values_are_refused(cluster, chart, values, words):
    with pytest.raises(Refused, match=words):
        cluster.helm("template", "other", "bad", chart, values)
