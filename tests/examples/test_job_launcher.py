"""The job launcher under uvicorn, with only the rights that its manifests grant."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.examples.programs import EXAMPLES, Program
from tests.support.objects import new_namespace
from tests.support.probes import listening_ports
from tests.support.waiting import eventually

FOLDER = EXAMPLES / "job_launcher"
NOW = "2026-01-01T00:00:00Z"


@pytest.fixture
def launcher(real_cluster, tmp_path, monkeypatch):
    real_cluster.kubectl("apply", "--validate=strict", f"-f={FOLDER / 'rbac.yaml'}")
    kubeconfig = real_cluster.kubeconfig_for("job-launcher", "job-launcher")
    monkeypatch.setenv("PYTHONASYNCIODEBUG", "1")
    monkeypatch.setenv("PYTHONWARNINGS", "always::ResourceWarning")
    script = tmp_path / "serve.py"
    script.write_text("import uvicorn; uvicorn.main()")
    args = ["launcher:app", f"--app-dir={FOLDER}", "--port=0", "--timeout-graceful-shutdown=5"]
    with Program(script, *args, kubeconfig=kubeconfig, log=tmp_path / "log") as program:
        [port] = program.wait_for(lambda: listening_ports(program.process.pid))
        program.url = f"http://127.0.0.1:{port}"
        yield program


def label(client, tenant, value):
    client.patch(client.get("namespaces", tenant), {"metadata": {"labels": {"example.com/tenant": value}}})


def complete(client, job):
    """What the Job controller would do, with the deletion that a TTL of 0 brings."""
    conditions = [{"type": each, "status": "True"} for each in ("SuccessCriteriaMet", "Complete")]
    status = {"startTime": NOW, "completionTime": NOW, "succeeded": 1, "conditions": conditions}
    client.delete(client.patch(job, {"status": status}, subresource="status"))


def events_of(response):
    lines = filter(None, response.iter_lines(chunk_size=None, decode_unicode=True))
    for event, data in zip(lines, lines, strict=False):
        yield event.removeprefix("event: "), json.loads(data.removeprefix("data: "))


def test_a_tenant_joins_launches_pages_streams_and_leaves(real_cluster, launcher):
    client, tenant = real_cluster.client, new_namespace(real_cluster.client)
    jobs_url = f"{launcher.url}/tenants/{tenant}/jobs"

    def launch(wait):
        return requests.post(jobs_url, params={"wait": wait}, json={"words": ["hello"]})

    assert requests.get(f"{launcher.url}/readyz").status_code == 200
    assert launch(0).status_code == 404
    label(client, tenant, "true")
    eventually(lambda: "Grant" in requests.get(jobs_url).text)
    real_cluster.kubectl(
        "apply", "--validate=strict", f"--namespace={tenant}", f"-f={FOLDER / 'tenant.yaml'}"
    )
    eventually(lambda: requests.get(jobs_url).status_code == 200, timeout=60)

    running = sorted(launch(0).json()["name"] for _ in range(3))
    eventually(lambda: len(requests.get(jobs_url).json()["jobs"]) == 3)
    first = requests.get(jobs_url, params={"limit": 2}).json()
    second = requests.get(jobs_url, params={"limit": 2, "after": first["next"]}).json()
    assert ([each["name"] for each in first["jobs"] + second["jobs"]], second["next"]) == (running, None)

    with (
        requests.get(f"{launcher.url}/tenants/{tenant}/events", stream=True) as stream,
        ThreadPoolExecutor() as pool,
    ):
        events = events_of(stream)
        kind, snapshot = next(events)
        assert (kind, [each["name"] for each in snapshot]) == ("snapshot", running)

        ending = pool.submit(launch, 60)
        complete(client, client.get("jobs", name := next(events)[1]["name"], tenant))
        assert (ending.result().json()["name"], ending.result().json()["state"]) == (name, "Complete")
        assert [next(events)[0] for _ in range(2)] == ["modified", "deleted"]

        vanishing = pool.submit(launch, 60)
        client.delete(client.get("jobs", next(events)[1]["name"], tenant))
        assert vanishing.result().status_code == 410

    assert 'informer_cache_objects{resource="jobs.batch"} 3.0' in requests.get(f"{launcher.url}/metrics").text
    label(client, tenant, None)
    eventually(lambda: requests.get(jobs_url).status_code == 404)

    assert launcher.terminate() in (0, -signal.SIGTERM)
    assert "shutdown complete" in launcher.output
    assert [
        word
        for word in ("Traceback", "Unclosed", "ResourceWarning", "was destroyed")
        if word in launcher.output
    ] == []
