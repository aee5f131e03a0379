"""The example operator as it is deployed: its manifests, its account, and two processes."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from tests.examples.programs import EXAMPLES, Program
from tests.support.probes import fetch, listening_ports
from tests.support.waiting import eventually

NAME = "website-operator"
LEASE_SECONDS = 8


@pytest.fixture
def client(real_cluster):
    client = real_cluster.client
    files = [
        f"-f={EXAMPLES / 'website_operator' / name}.yaml"
        for name in ("crd", "namespace", "rbac", "deployment")
    ]
    real_cluster.kubectl("apply", "--validate=strict", *files)
    real_cluster.kubectl("wait", "--for=condition=Established", "crd/websites.example.com")
    yield client
    client.delete(client.get("crds", "websites.example.com"))


@pytest.fixture
def start(real_cluster, client, tmp_path):
    """Starts a replica as the Deployment would, but with its probes on loopback and a shorter Lease."""
    pod = client.get("deployments", NAME, NAME).at("spec.template.spec")
    kubeconfig = real_cluster.kubeconfig_for(NAME, pod["serviceAccountName"])
    args = [*pod["containers"][0]["args"], "--host=127.0.0.1", "--port=0", f"--lease={LEASE_SECONDS}"]
    with contextlib.ExitStack() as stack:
        yield lambda name, *more: stack.enter_context(
            Program("website_operator/websites.py", *args, *more, kubeconfig=kubeconfig, log=tmp_path / name)
        )


def website(name, namespace):
    metadata, spec = {"name": name, "namespace": namespace}, {"host": f"{name}.test", "html": "hi"}
    return {"apiVersion": "example.com/v1", "kind": "Website", "metadata": metadata, "spec": spec}


def get(replica, path):
    [port] = replica.wait_for(lambda: listening_ports(replica.process.pid))
    return fetch(port, path)


def leads(replica):
    return f'leader_election_master_status{{name="{NAME}"}} 1.0' in get(replica, "/metrics")[1]


@pytest.mark.timeout(400)
def test_sigterm_and_sigkill_both_hand_over_with_every_website_published_once(
    real_cluster, client, namespace, start
):
    def wait_until_ready(replica):
        container = client.get("deployments", NAME, NAME).at("spec.template.spec.containers[0]")
        paths = [
            container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")
        ]
        replica.wait_for(lambda: all(get(replica, path)[0] == 200 for path in paths))

    def lease():
        return client.get("leases", NAME, NAME)["spec"]

    def pages():
        return sorted(page.owner_references[0]["name"] for page in client.list("cm", namespace))

    def published():
        sites = client.list("websites.example.com", namespace)
        return sorted(site.name for site in sites if site.get("status"))

    def directory():
        return client.list("configmaps", NAME)

    def create_a_burst_for(leader, prefix):
        """Returns as soon as the leader has begun on it."""
        before = len(pages())
        with ThreadPoolExecutor(10) as pool:
            list(pool.map(client.create, [website(f"{prefix}{number}", namespace) for number in range(20)]))
        leader.wait_for(lambda: len(pages()) > before)

    first, second = start("first"), start("second")
    wait_until_ready(first)
    wait_until_ready(second)
    eventually(lambda: leads(first) or leads(second))
    if leads(second):
        first, second = second, first
    assert not leads(second)

    second.process.send_signal(signal.SIGSTOP)  # so that what the leader leaves behind can be looked at
    create_a_burst_for(first, "a")
    assert first.terminate() == 0
    assert not lease().get("holderIdentity")
    assert pages() == published()
    second.process.send_signal(signal.SIGCONT)
    second.wait_for(lambda: len(published()) == 20)
    assert pages() == published()

    third = start("third")  # in the place of the first
    wait_until_ready(third)
    create_a_burst_for(second, "b")
    assert second.terminate(signal.SIGKILL) == -signal.SIGKILL
    abandoned = lease()
    third.wait_for(lambda: leads(third) and len(published()) == 40)
    waited = datetime.fromisoformat(lease()["acquireTime"]) - datetime.fromisoformat(abandoned["renewTime"])
    assert waited.total_seconds() >= LEASE_SECONDS
    assert pages() == published()
    assert len(directory()) == 40
    assert len(client.list("deployments", namespace)) == len(client.list("services", namespace)) == 40
    assert "Website" not in {event.at("involvedObject.kind") for event in client.list("events", namespace)}

    # This control plane runs no Pods, so report the rollout as the Deployment controller would.
    counts = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas", "availableReplicas"), 1)
    web = client.get("deployments", "a0", namespace)
    client.patch(web, {"status": {"observedGeneration": web.generation, **counts}}, subresource="status")
    real_cluster.kubectl("wait", "--for=condition=Ready", "website/a0", f"--namespace={namespace}")

    for site in client.list("websites.example.com", namespace):
        client.delete(site)
    third.wait_for(lambda: not client.list("websites.example.com", namespace))
    assert directory() == []
    assert third.terminate() == 0
    output = first.output + second.output + third.output
    assert "Traceback" not in output
    assert "forbidden" not in output.lower()


@pytest.mark.timeout(400)
def test_it_goes_from_a_leader_to_shards_in_which_both_replicas_work(client, namespace, start):
    def published():
        return sum(bool(site.condition("Ready")) for site in client.list("websites.example.com", namespace))

    def holds(replica, shards):
        return f'informer_shards_held{{name="{NAME}"}} {shards}.0' in get(replica, "/metrics")[1]

    old = start("old")
    old.wait_for(lambda: leads(old))
    first, second = start("first", "--shards=4"), start("second", "--shards=4")
    for replica in (first, second):
        replica.wait_for(lambda: get(replica, "/readyz")[0] == 200)  # noqa: B023
        assert holds(replica, 0)

    assert old.terminate() == 0
    first.wait_for(lambda: holds(first, 2) and holds(second, 2))
    for number in range(30):
        client.create(website(f"site{number}", namespace))
    first.wait_for(lambda: published() == 30)
    for replica in (first, second):
        assert (
            f'workqueue_adds_total{{controller="{NAME}",name="{NAME}"}} 0.0'
            not in get(replica, "/metrics")[1]
        )
        assert f'workqueue_adds_total{{controller="{NAME}",name="{NAME}"}}' in get(replica, "/metrics")[1]

    assert first.terminate() == 0
    for site in client.list("websites.example.com", namespace):
        client.delete(site)
    second.wait_for(lambda: not client.list("websites.example.com", namespace))
    assert second.terminate() == 0
    assert "Traceback" not in first.output + second.output
    assert "forbidden" not in (first.output + second.output).lower()
