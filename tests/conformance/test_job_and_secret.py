"""A Job owns a Secret and is deleted: through this library, the official client and kubectl."""

import json
import os
import subprocess
import uuid

import pytest

from informer.testing._control_plane import programs
from tests.conformance.harness import POD_SPEC, Api, named, outline, owner, version_of

JOB = {"apiVersion": "batch/v1", "kind": "Job", **named("backup"), "spec": {"template": {"spec": POD_SPEC}}}
ORDER = {
    "Background": ["DELETED backup", "DELETED password"],
    "Foreground": ["MODIFIED backup", "DELETED password", "DELETED backup"],
    "Orphan": ["MODIFIED backup", "MODIFIED password", "DELETED backup"],
}


class ThisLibrary:
    def __init__(self, cluster, namespace, request):
        self.client, self.namespace = cluster.client, namespace

    def create(self, body):
        return self.client.create(
            {**body, "metadata": {**body["metadata"], "namespace": self.namespace}}
        ).to_dict()

    def delete_job(self, policy):
        self.client.delete(self.client.get("jobs", "backup", self.namespace), propagation=policy)


class OfficialClient:
    def __init__(self, cluster, namespace, request):
        from kubernetes.client import BatchV1Api, CoreV1Api

        self.batch, self.core = BatchV1Api(cluster.api_client), CoreV1Api(cluster.api_client)
        self.api_client, self.namespace = cluster.api_client, namespace

    def create(self, body):
        create = (
            self.batch.create_namespaced_job if body["kind"] == "Job" else self.core.create_namespaced_secret
        )
        return self.api_client.sanitize_for_serialization(create(self.namespace, body))

    def delete_job(self, policy):
        self.batch.delete_namespaced_job("backup", self.namespace, propagation_policy=policy)


class Kubectl:
    def __init__(self, cluster, namespace, request):
        request.getfixturevalue("_informer_control_plane")  # It skips the test if the programs are missing.
        program = programs.find("kubectl")
        self.command = [str(program), "--namespace", namespace]
        self.environment = {**os.environ, "KUBECONFIG": str(cluster.kubeconfig)}

    def run(self, *arguments, body=None):
        done = subprocess.run(
            [*self.command, *arguments],
            input=json.dumps(body),
            env=self.environment,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def create(self, body):
        return json.loads(self.run("create", "-f", "-", "-o", "json", body=body))

    def delete_job(self, policy):
        self.run("delete", "job", "backup", f"--cascade={policy.lower()}")


@pytest.fixture
def api(cluster):
    with Api(cluster, uuid.uuid4().hex[:10]) as api:
        yield api


def delete_and_check(api, user, policy, order):
    jobs, secrets = api.path("jobs", "batch/v1"), api.path("secrets")
    reference = owner(user.create(JOB), blockOwnerDeletion=True)
    secret = {"apiVersion": "v1", "kind": "Secret", "stringData": {"password": "swordfish"}}
    user.create({**secret, **named("password", ownerReferences=[reference])})
    api.wait_for_collector(secrets)
    watches = {"backup": api.watch(jobs, view=outline), "password": api.watch(secrets)}

    user.delete_job(policy)

    versions = [int(version_of(watches[event.split()[1]].expect(event))) for event in order]
    assert versions == sorted(versions)
    api.wait_for_collector(secrets)
    left = [item["metadata"].get("ownerReferences") for item in api.get(secrets)["items"]]
    assert left == ([] if "DELETED password" in order else [None])


@pytest.mark.parametrize("policy", ORDER)
@pytest.mark.parametrize("user", [ThisLibrary, OfficialClient, Kubectl])
def test_a_secret_follows_its_job_as_the_policy_says(api, user, policy, request):
    delete_and_check(api, user(api.cluster, api.namespace, request), policy, ORDER[policy])


def test_a_job_deleted_with_no_policy_orphans_its_secret(api, request):
    delete_and_check(api, OfficialClient(api.cluster, api.namespace, request), None, ORDER["Orphan"])


def test_kubectl_applies_patches_gets_and_deletes_with_no_extra_flags(api, request):
    kubectl = Kubectl(api.cluster, api.namespace, request)

    def manifest(*images):
        containers = [{"name": image, "image": image} for image in images]
        template = {"template": {"spec": {"containers": containers}}}
        return {"apiVersion": "v1", "kind": "PodTemplate", **named("web"), **template}

    kubectl.run("apply", "-f", "-", body=manifest("a", "b"))
    kubectl.run("patch", "podtemplate", "web", "-p", json.dumps(manifest("sidecar")))
    assert "configured" in kubectl.run("apply", "-f", "-", body=manifest("c", "a"))
    images = kubectl.run("get", "podtemplate", "web", "-o", "jsonpath={.template.spec.containers[*].image}")
    assert images.split() == ["sidecar", "c", "a"]
    assert "web" in kubectl.run("get", "podtemplates")
    kubectl.run("delete", "-f", "-", body=manifest("a"))
    api.get(api.path("podtemplates/web"), expect=404)
