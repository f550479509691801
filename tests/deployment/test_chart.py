"""Installs the charts into a real kube-apiserver, and runs the pods that it admits."""

import base64
import contextlib
import dataclasses
import json
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
from support.commands import ROOT, wait_until

from elastic_comm.config import Config

yaml = pytest.importorskip("yaml")
pytest.importorskip("cryptography")

from api_server import Refused, core, path_of, running_cluster  # noqa: E402
from kubelet import heartbeats, serving_logs  # noqa: E402
from node import Node, start_beside_api_server  # noqa: E402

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
        cluster.create(core("Namespace", name="privileged"))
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


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("node")) as node:
        yield node


@pytest.fixture(scope="module")
def controllers(cluster, installed, node):
    """A standby, which all tests leave alive, and the first leader."""
    await_etcd(start_replicas(cluster, node, installed, "etcd", 3)[0])
    return sorted(start_replicas(cluster, node, installed, "controller", 2), key=leads)


def make_secret(cluster, controller, name):
    """As the manual does."""
    files = {
        "token": controller.exec("elastic-comm", "token", "--job", f"team.{name}"),
        "ca.crt": controller.exec("cat", "/run/elastic-comm/tls/ca.crt"),
    }
    cluster.create(core("Secret", name=name, namespace="team") | {"stringData": files})
    return files


def status_of(controller, job):
    return json.loads(controller.exec("elastic-comm", "status", "--json", "--job", job))["jobs"][0]


class Release:
    """Of the job's chart."""

    def __init__(self, cluster, name, values, namespace="team"):
        self._cluster, self.name, self._values, self._namespace = cluster, name, values, namespace
        cluster.helm("install", namespace, name, JOB_CHART, values)

    def upgrade(self, **changes):
        self._cluster.helm("upgrade", self._namespace, self.name, JOB_CHART, self._values | changes)

    def pods(self, count):
        admitted = self._cluster.pods(self._namespace, f"elastic-comm/job={self.name}", count)
        return {manifest["metadata"]["name"]: manifest for manifest in admitted}

    def watcher_pod(self):
        return self._cluster.pods(self._namespace, f"elastic-comm/watcher={self.name}", 1)[0]

    def start_watcher(self, folder):
        objects = self._cluster.objects(self._namespace, "configmaps")
        return start_beside_api_server(self._cluster, self.watcher_pod(), objects, folder)


def exited(status):
    return {"terminated": {"exitCode": status}}


def test_a_job_trains_through_a_kill_and_follows_its_number_of_pods(
    cluster, installed, node, controllers, authority, tmp_path
):
    values = {
        "script": [str(HERE / "pod_training.py"), str(tmp_path / "stop")],
        "env": {"ELASTIC_COMM_HEARTBEAT_TIMEOUT": LONG_TIMEOUTS["heartbeat_timeout"]},
        "pods": 3,
        "group": {"startPods": 2, "minPods": 1, "maxPods": 2},
        "workersPerPod": 1,
    }
    (standby, leader), started = controllers, {}
    files = make_secret(cluster, standby, "gpt")
    release, team = Release(cluster, "gpt", values), cluster.objects("team", KINDS)

    def start_one_of(count):
        name, manifest = next(
            each for each in release.pods(count).items() if each[0] not in started
        )
        pod = started[name] = node.add(cluster.bind(manifest, f"gpu-{len(started)}"), team)
        pod.start()
        cluster.report(pod.manifest, "Running")
        return pod

    victim = start_one_of(3)
    assert not victim.is_ready()
    survivor = start_one_of(3)
    survivor.main.expect("trains with 2")
    spare = start_one_of(3)
    wait_until(lambda: survivor.is_ready() and spare.is_ready(), "ready pods")
    victim.kill()
    leader.kill()
    spare.main.expect("trains with 2")
    cluster.report(victim.manifest, "Failed")
    assert len(release.pods(3).keys() - started) == 1  # It has been replaced.

    release.upgrade(pods=1)
    kept = release.pods(1)
    leaver, stayer = sorted((survivor, spare), key=lambda pod: pod.name in kept)
    alone, redone = (len(stayer.main.find(text)) for text in ("trains with 1", "redoes a step"))
    leaver.main.process.send_signal(signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):  # As on a spot machine.
        leaver.main.process.wait(15)
    leaver.kill()
    assert leaver.main.wait() != 0, "a launcher that succeeds would end the training"
    stayer.main.expect("trains with 1", alone + 1)
    assert len(stayer.main.find("redoes a step")) == redone
    release.upgrade(pods=3)
    joiner = start_one_of(3)
    joiner.main.expect("trains with 2")
    job = status_of(standby, "team.gpt")
    assert job["departures"][-1]["reason"] == "left"
    nodes = {pod.manifest["spec"]["nodeName"] for pod in (stayer, joiner)}
    assert {member["host"] for member in job["members"]} == nodes

    logs = serving_logs(
        cluster, "gpu-3", authority.issue("127.0.0.1"), lambda name: started[name].main.output
    )
    with logs, release.start_watcher(tmp_path) as watcher:
        watcher.expect("waiting for the end")
        (tmp_path / "stop").touch()
        assert (stayer.main.wait(), joiner.main.wait()) == (0, 0)
        [(samples, total)] = stayer.main.find(r"added (\d+) samples up to (\d+)")
        assert int(total) == sum(range(int(samples))) > 0
        stayer.start()  # As its kubelet does.
        assert stayer.main.wait() == 0 and "has called init" not in stayer.main.output
        cluster.report(stayer.manifest, "Running", restartCount=1, lastState=exited(0))
        assert watcher.wait() == 0
        assert f"{joiner.name}: [0] added {samples} samples up to {total}" in watcher.output
    assert release.pods(0) == {}
    cluster.report(release.watcher_pod(), "Succeeded")
    cluster.await_job("team", "gpt", "Complete")
    with pytest.raises(Refused, match="this training has ended"):
        release.upgrade(pods=3)

    own_token = base64.b64decode(installed["Secret", "elastic-comm-token"]["data"]["token"])
    for pod in (*controllers, victim, survivor, spare, joiner):
        shown = pod.main.output + json.dumps(pod.container)
        assert own_token.decode() not in shown and files["token"].strip() not in shown


@pytest.mark.soak
def test_spares_are_whole_pods_also_on_one_node(cluster, node, controllers, tmp_path):
    values = {
        "script": [str(HERE / "pod_training.py"), str(tmp_path / "stop")],
        "env": {"ELASTIC_COMM_HEARTBEAT_TIMEOUT": 20},
        "pods": 3,
        "group": {"startPods": 2, "minPods": 1, "maxPods": 2},
        "workersPerPod": 2,
    }
    make_secret(cluster, controllers[0], "whole")
    release, team = Release(cluster, "whole", values), cluster.objects("team", KINDS)
    pods = [node.add(cluster.bind(each, "large"), team) for each in release.pods(3).values()]
    for pod in pods:
        pod.start()

    def training():
        return sorted(len(pod.main.find("trains with 4")) for pod in pods)

    wait_until(lambda: sum(training()) == 4 and all(pod.is_ready() for pod in pods), "ready pods")
    assert training() == [0, 2, 2]
    (tmp_path / "stop").touch()
    assert [pod.main.wait() for pod in pods] == [0, 0, 0]


def test_twenty_lost_pods_all_come_back_and_none_counts_as_a_failure(cluster, tmp_path):
    """With a Job's back-off, this would take hours."""
    release = Release(cluster, "spot", {"pods": 3, "backoffLimit": 0})
    ways = [
        cluster.evict,
        lambda pod: cluster.report(pod, "Failed", state=exited(137)),
        lambda pod: cluster.request("DELETE", path_of(pod)),  # It stays Terminating.
        lambda pod: cluster.request("DELETE", f"{path_of(pod)}?gracePeriodSeconds=0"),
    ]
    with release.start_watcher(tmp_path) as watcher:
        watcher.expect("waiting for the end")
        seen = set(pods := release.pods(3))
        for number in range(20):
            ways[number % len(ways)](cluster.bind(pods[min(pods)], f"spot-{number}"))
            seen.update(pods := release.pods(3))
        assert len(seen) == 23
        cluster.report(pods[min(pods)], "Running", state=exited(0))
        assert watcher.wait() == 0 and release.pods(0) == {}


def test_a_dead_nodes_pods_come_back_while_they_are_still_terminating(cluster):
    release = Release(cluster, "dead", {"pods": 2, "deadNodeSeconds": 1})
    doomed, safe = release.pods(2).values()
    watcher = release.watcher_pod()
    with heartbeats(cluster, "alive"):
        with heartbeats(cluster, "doomed"):
            for pod, name in ((doomed, "doomed"), (watcher, "doomed"), (safe, "alive")):
                cluster.report(cluster.bind(pod, name), "Running", ready=True)
        wait_until(lambda: doomed["metadata"]["name"] not in release.pods(2), "a new pod")
        wait_until(lambda: path_of(release.watcher_pod()) != path_of(watcher), "a new watcher")
        assert "deletionTimestamp" in cluster.request("GET", path_of(doomed))["metadata"]


def test_a_drain_leaves_enough_pods_that_have_the_state(cluster):
    release = Release(cluster, "drain", {"pods": 4, "group": {"minPods": 2}})
    *ready, loading = (cluster.bind(pod, "drained") for pod in release.pods(4).values())
    for pod in (*ready, loading):
        cluster.report(pod, "Running", ready=pod is not loading)
    budget = "/apis/policy/v1/namespaces/team/poddisruptionbudgets/drain"
    wait_until(lambda: cluster.request("GET", budget)["status"]["currentHealthy"] == 3, "3 pods")
    cluster.evict(ready[0])
    cluster.evict(loading)
    with pytest.raises(Refused, match="disruption budget"):
        cluster.evict(ready[1])


def test_launchers_that_keep_failing_fail_the_job_and_free_their_gpus(cluster, tmp_path):
    release = Release(cluster, "bug", {"pods": 2, "backoffLimit": 3})
    for pod in release.pods(2).values():
        cluster.report(pod, "Running", restartCount=2, lastState=exited(1))
    for attempt in ("first", "after the first watcher's loss"):
        with release.start_watcher(tmp_path / attempt) as watcher:
            assert watcher.wait() == 1 and "launchers have failed 4 times" in watcher.output
        assert release.pods(0) == {}
    cluster.report(release.watcher_pod(), "Failed")
    cluster.await_job("team", "bug", "Failed")


def test_one_launcher_that_keeps_failing_ends_no_training(cluster, tmp_path):
    release = Release(cluster, "lemon", {"pods": 2, "backoffLimit": 3})
    good, bad = release.pods(2).values()
    cluster.report(good, "Running", ready=True, state={"running": {}})
    cluster.report(bad, "Running", restartCount=50, lastState=exited(1))
    with release.start_watcher(tmp_path) as watcher:
        watcher.expect("waiting for the end")
        time.sleep(1)  # For its first look. Without that, the test would only show less.
        cluster.report(good, "Running", state=exited(0))
        assert watcher.wait() == 0


def test_the_chart_fits_a_clusters_conventions(cluster):
    runtime = {"apiVersion": "node.k8s.io/v1", "handler": "nvidia"}
    cluster.create(
        core("RuntimeClass", name="nvidia") | runtime,
        core("ServiceAccount", name="storage", namespace="privileged"),
    )
    zone = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [zone]}}
    passed_on = {
        "affinity": {"nodeAffinity": required},
        "serviceAccountName": "storage",
        "schedulerName": "volcano",
        "runtimeClassName": "nvidia",
        "hostNetwork": True,
    }
    source = {"secretKeyRef": {"name": "hub", "key": "token"}}
    values = passed_on | {
        "job": "gpt",
        "labels": {"kueue.x-k8s.io/queue-name": "research"},
        "annotations": {"owner": "a: b"},
        "podLabels": {"team": "7"},
        "env": {"TOKEN": {"valueFrom": source}, "STEPS": 10**6, "OFF": False, "HOME": None},
        "podSecurityContext": {"runAsUser": 1000},
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
    }
    release = Release(cluster, "fit", values, "privileged")
    pod = next(iter(release.pods(5).values()))
    spec, [workers] = pod["spec"], pod["spec"]["containers"]
    assert {key: spec[key] for key in passed_on} == passed_on
    assert spec["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert spec["securityContext"]["runAsUser"] == 1000 and pod["metadata"]["labels"]["team"] == "7"
    assert workers["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    env = {each["name"]: each.get("value") or each["valueFrom"] for each in workers["env"]}
    assert (env["TOKEN"], env["STEPS"], env["OFF"]) == (source, "1000000", "false")
    assert (env["ELASTIC_COMM_JOB"], env["ELASTIC_COMM_HOST_SIZE"]) == ("gpt", "8")
    assert "HOME" not in env
    metadata = cluster.objects("privileged", "deployments")["Deployment", "fit"]["metadata"]
    assert metadata["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    assert metadata["annotations"]["owner"] == "a: b"
    with pytest.raises(Refused, match="fixed once installed"):
        release.upgrade(script=["another.py"])


def test_the_kubeflow_runtimes_pods_train_as_one_job(cluster, node, controllers, tmp_path):
    """The test does to the runtime what Trainer and JobSet would."""
    runtime = yaml.safe_load((ROOT / "deploy/kubeflow/runtime.yaml").read_text())
    [replicated] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    spec = replicated["template"]["spec"] | {"parallelism": 2, "completions": 2}
    spec["template"]["metadata"]["labels"]["jobset.sigs.k8s.io/jobset-name"] = "bert"
    [container] = spec["template"]["spec"]["containers"]
    container["args"] = [str(HERE / "pod_training.py"), str(tmp_path / "stop")]
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    container["env"] += [
        {
            "name": "ELASTIC_COMM_TOKEN",
            "valueFrom": {"secretKeyRef": {"name": "bert", "key": "token"}},
        },
        {"name": "ELASTIC_COMM_HEARTBEAT_TIMEOUT", "value": "6"},
        {"name": "PET_NNODES", "value": "2"},
        {"name": "PET_NPROC_PER_NODE", "value": "1"},
        {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": index}}},
        {"name": "PET_MASTER_ADDR", "value": "bert-node-0-0.bert"},
        {"name": "PET_MASTER_PORT", "value": "29500"},
    ]
    authority = {"data": {"ca.crt": make_secret(cluster, controllers[0], "bert")["ca.crt"]}}
    cluster.create(
        core("ConfigMap", name="elastic-comm-ca", namespace="team") | authority,
        core("Job", name="bert-node-0", namespace="team")
        | {"apiVersion": "batch/v1", "spec": spec},
    )
    team = cluster.objects("team", KINDS)
    admitted = cluster.pods("team", "jobset.sigs.k8s.io/jobset-name=bert", 2)
    admitted.sort(key=lambda pod: pod["metadata"]["name"])
    first, second = (node.add(cluster.bind(pod, "shared"), team) for pod in admitted)
    first.start()
    second.start()
    second.main.expect("trains with 2")
    assert [each["host"] for each in status_of(controllers[0], "team.bert")["members"]] == [
        "shared"
    ] * 2
    first.kill()
    second.main.expect("trains with 1")
    cluster.report(first.manifest, "Failed")
    (tmp_path / "stop").touch()
    assert second.main.wait() == 0
    cluster.report(second.manifest, "Succeeded")
    cluster.await_job("team", "bert-node-0", "SuccessCriteriaMet")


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
        (CHART, {"settings": {"heartbeat_timout": 5}}, "heartbeat_timout is not a setting"),
        (CHART, {"settings": {"lease": {"seconds": 5}}}, "settings.lease"),
        (CHART, {"tls": {"mutual": True}}, "existingSecret"),
        (JOB_CHART, {"pods": 1}, "never start"),
        (JOB_CHART, {"controller": "elastic-comm.svc"}, "controller"),
        (JOB_CHART, {"env": {"A": {"valuefrom": {"fieldRef": {}}}}}, "valuefrom"),
        (JOB_CHART, {"env": {"A": {"valueFrom": {"secretRef": {}}}}}, "secretRef"),
        (JOB_CHART, {"env": {"A": [1, 2]}}, "env.A"),
        (JOB_CHART, {"env": {"ELASTIC_COMM_TIMOUT": 5}}, "TIMOUT is not a setting"),
        (JOB_CHART, {"env": {"ELASTIC_COMM_timeout": 5}}, "timeout is not a setting"),
        (JOB_CHART, {"env": {"ELASTICCOMM_TIMEOUT": 5}}, "TIMEOUT is not a setting"),
        (JOB_CHART, {"env": [{"name": "A", "value": "b"}]}, "env"),
        (JOB_CHART, {"script": ["train.py", {"--lr": 1}]}, "script.1"),
        (JOB_CHART, {"labels": {"gpu": True}}, "labels.gpu"),
        (JOB_CHART, {"resources": {"limit": {"cpu": 1}}}, "limit"),
        (JOB_CHART, {"hostNetwork": "yes"}, "hostNetwork"),
    ],
)
def test_bad_values_are_refused(cluster, chart, values, words):
    with pytest.raises(Refused, match=words):
        cluster.helm("template", "other", "bad", chart, values)


def test_the_controllers_chart_knows_every_setting(cluster):
    settings = {setting.name: "x" for setting in dataclasses.fields(Config)}
    cluster.helm("template", "other", "all", CHART, {"settings": settings})


def test_the_training_chart_knows_every_variable(cluster):
    names = ["config", *(setting.name for setting in dataclasses.fields(Config))]
    env = {f"ELASTIC_COMM_{name.upper()}": "x" for name in names}
    cluster.helm("template", "other", "all", JOB_CHART, {"env": env | {"ELASTIC_COMM_OLD": None}})


def test_a_network_policys_list_can_be_dropped(cluster):
    cluster.helm("template", "other", "x", CHART, {"networkPolicy": {"clients": None}})
    cluster.helm("template", "other", "x", JOB_CHART, {"networkPolicy": {"from": None}})


def test_a_value_that_was_dropped_stays_so_when_the_job_is_resized(cluster):
    release = Release(cluster, "plain", {"resources": {"limits": {"rdma/hca": None}}})
    cluster.run("helm", "upgrade", "-nteam", "plain", JOB_CHART, "--reuse-values", "--set=pods=6")
    for pod in release.pods(6).values():
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}


def test_a_mistake_deep_in_a_value_is_refused_by_the_api_server(cluster):
    with pytest.raises(Refused, match="operater"):
        Release(cluster, "typo", {"tolerations": [{"key": "a", "operater": "Exists"}]})
    assert ("Deployment", "typo") not in cluster.objects("team", "deployments")
