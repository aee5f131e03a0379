"""Version 0.1.0 wrote tests/fixtures/pickles, and 0.3.0 added format 2. Never write those files again."""

import pickle
from pathlib import Path

import pytest

from informer import Cause, Delta, DeltaType, NotFound, Object, Resource

FOLDER = Path(__file__).parents[1] / "fixtures" / "pickles"
METADATA = {
    "name": "web",
    "namespace": "shop",
    "uid": "u1",
    "resourceVersion": "7",
    "generation": 2,
    "deletionTimestamp": "2026-01-01T00:00:00Z",
    "labels": {"a": "b"},
    "finalizers": ["example.com/f"],
}
HEAD = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": METADATA}
WHOLE = {**HEAD, "data": {"k": "é\u2028\U0001f600"}}


@pytest.fixture(params=range(6))
def stored(request):
    return pickle.loads((FOLDER / f"protocol-{request.param}.pickle").read_bytes())


def test_whole_objects_open_whole(stored):
    for obj in (stored["whole"], stored["compressed"]):
        assert obj.cluster is None
        assert obj.to_dict() == WHOLE and obj == Object.from_dict(WHOLE)
        assert (obj.key, obj.uid, obj.resource_version, obj.generation) == ("shop/web", "u1", "7", 2)
        assert (obj.labels, obj.deleting, obj.partial) == ({"a": "b"}, True, False)
    assert stored["with managed fields"].at("metadata.managedFields") == [{"manager": "m"}]
    assert stored["no kind"].to_dict() == {"metadata": {"name": "n"}}
    assert stored["not UTF-8"]["data"] == {"k": "\ufffd"}
    assert stored["deep"]["b"] == 1 and stored["deep"].to_json().count(b"[") == 2000


def test_partial_objects_stay_partial(stored):
    assert stored["transformed"].partial
    assert stored["transformed"].to_dict(partial=True) == {**HEAD, "n": 1}
    for obj in (stored["metadata only"], stored["failed transform"]):
        assert obj.to_dict(partial=True) == HEAD
        with pytest.raises(ValueError, match="only its metadata"):
            obj.get("data")


def test_the_values_that_travel_with_objects_open_too(stored):
    whole, resource, error = Object.from_dict(WHOLE), stored["resource"], stored["error"]

    assert stored["delta"] == Delta(DeltaType.MODIFIED, whole, whole, Cause.RELIST)
    assert resource == Resource("apps", "v1", "deployments", "Deployment")
    assert (resource.singular, resource.short_names, resource.verbs) == ("deployment", ("deploy",), ("get",))
    assert (type(error), error.status, error.details) == (NotFound, 404, {"name": "n"})
    assert stored["labels"] == {"a": "b"}


def test_format_2_opens_with_its_cluster_and_is_written_only_for_an_object_that_has_one():
    obj = pickle.loads((FOLDER / "format-2.pickle").read_bytes())

    assert (obj.cluster, obj.to_dict()) == ("europe", WHOLE)
    assert obj.__getstate__()[:4] + obj.__getstate__()[5:] == (2, "v1", "ConfigMap", "whole", "europe")
    assert Object.from_dict(WHOLE).__getstate__()[:-1] == (1, "v1", "ConfigMap", "whole")
