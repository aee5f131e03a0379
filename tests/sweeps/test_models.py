"""What the server serves becomes an official model, and that model is taken back unchanged."""

import base64
import copy
import pickle
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import kubernetes.client as official
import kubernetes_asyncio.client as asyncio_models
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from informer import Conflict, Object
from informer._model import models
from tests.support.objects import new_namespace
from tests.support.waiting import eventually

MINIMAL = yaml.safe_load(Path(__file__).with_name("minimal.yaml").read_text())
KINDS = [name for name in MINIMAL if not name.startswith(".")]


@pytest.fixture
def client(real_cluster):
    return real_cluster.client


@pytest.fixture
def ns(client):
    return new_namespace(client)


@pytest.fixture
def built_in(client):
    discovery = client._rest.discovery
    return [
        each for each in (discovery.cached() or discovery.refresh()).resources if "example" not in each.group
    ]


def signing_request():
    builder = x509.CertificateSigningRequestBuilder(x509.Name.from_rfc4514_string("CN=a"))
    request = builder.sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
    return base64.b64encode(request.public_bytes(serialization.Encoding.PEM)).decode()


def minimal(resource, namespace):
    body = {"metadata": {"name": f"{namespace}-{resource.kind.lower()}"}} | copy.deepcopy(
        MINIMAL[str(resource)]
    )
    if resource.namespaced:
        body["metadata"]["namespace"] = namespace
    if resource.kind == "Event":
        body["regarding" if resource.group else "involvedObject"] = {"namespace": namespace}
    if resource.kind == "CertificateSigningRequest":
        body["spec"]["request"] = signing_request()
    return {"apiVersion": resource.api_version, "kind": resource.kind, **body}


def is_newer_than_the_package(resource):
    """Such kinds have no model. Before version 34, the package's V1ResourceClaim is a part of a Pod."""
    newer = resource.group == "resource.k8s.io" or resource.kind == "VolumeAttributesClass"
    return newer and not hasattr(official, "ResourceV1Api")


def models_of(obj):
    """From the kubernetes package, and from one whose models are of the older, plain style."""
    model = obj.to_model()
    return (
        model,
        obj.to_model(getattr(asyncio_models, type(model).__name__)),
        pickle.loads(pickle.dumps(model)),
    )


def test_the_sweep_has_every_kind_that_the_server_stores(built_in):
    assert {str(each) for each in built_in if "update" in each.verbs} == set(KINDS)


@pytest.mark.parametrize("name", KINDS)
def test_a_minimal_object_becomes_a_model_that_changes_nothing(client, ns, built_in, name):
    versions = [each for each in built_in if str(each) == name]
    created = client.create(minimal(versions[0], ns))
    if is_newer_than_the_package(versions[0]):
        with pytest.raises(TypeError, match="no model"):
            created.to_model()
        return
    models_of(created)

    def is_unchanged(resource):
        try:
            # A first update may record the server's own defaults in managedFields, whatever the body.
            obj = client.update(client.get(resource, created.name, ns).to_dict())
            for model in models_of(obj):
                assert client.update(model).to_dict() == obj.to_dict()
        except Conflict:  # the server's own controllers wrote its first status meanwhile
            return False
        return True

    try:
        for resource in versions:
            eventually(lambda resource=resource: is_unchanged(resource))
    finally:
        client.delete(created)


def test_what_the_server_makes_for_itself_becomes_a_model(client, ns, built_in):
    # Each kind of Event is also served in the other group, with nulls for what it lacks.
    for resource in (each for each in built_in if each.kind == "Event"):
        body = minimal(resource, ns)
        client.create({**body, "metadata": {"generateName": "e-", "namespace": ns}})
    for resource in built_in:
        if "watch" in resource.verbs and not is_newer_than_the_package(resource):
            for obj in client.list(resource, ns)[:20]:
                assert all(model.metadata.uid == obj.uid for model in models_of(obj))

    times = [each.to_model().event_time for each in client.list("events.events.k8s.io", ns)]
    assert set(times) == {None, datetime(2026, 1, 1, tzinfo=UTC)}


@pytest.mark.parametrize("package", [official, asyncio_models])
def test_a_model_is_sent_whole(client, namespace, package):
    context = package.V1SecurityContext(run_as_non_root=True, allow_privilege_escalation=False, run_as_user=0)
    spec = package.V1PodSpec(containers=[package.V1Container(name="c", image="i", security_context=context)])
    right = {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "runAsUser": 0}

    whole = package.V1Pod(metadata=package.V1ObjectMeta(name="a", namespace=namespace), spec=spec)
    inside = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "b", "namespace": namespace},
        "spec": spec,
    }

    for body in (whole, inside):
        assert client.create(body).at("spec.containers[0].securityContext") == right


@pytest.mark.parametrize("package", [official, asyncio_models])
@pytest.mark.parametrize("microsecond", [0, 120_000])
def test_both_formats_of_time_are_written_as_the_server_wants(client, namespace, package, microsecond):
    moment = datetime(2026, 1, 1, 2, 0, 0, microsecond, timezone(timedelta(hours=2)))
    metadata = package.V1ObjectMeta(name="a", namespace=namespace)
    about = package.V1ObjectReference(namespace=namespace)

    lease = client.create(package.V1Lease(metadata=metadata, spec=package.V1LeaseSpec(renew_time=moment)))
    event = client.create(
        package.CoreV1Event(metadata=metadata, involved_object=about, last_timestamp=moment)
    )

    assert lease.at("spec.renewTime") == f"2026-01-01T00:00:00.{microsecond:06}Z"
    assert event["lastTimestamp"] == "2026-01-01T00:00:00Z"


def test_a_custom_kind_in_a_group_of_the_kubernetes_project_gets_no_built_in_model():
    body = {"apiVersion": "policy.networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "a"}}
    with pytest.raises(TypeError, match="no model for NetworkPolicy"):
        Object.from_dict(body).to_model()
    assert models.model_for("networking.k8s.io/v1", "NetworkPolicy") is official.V1NetworkPolicy
