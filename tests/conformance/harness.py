"""Runs a scenario on the fake and on the real control plane, and compares all that each of them said.

A scenario talks plain HTTP through an Api, which notes every reply and event. Before the two transcripts
are compared, UIDs and resource versions are numbered in order of appearance, so that which of them are equal
still counts. Times, managedFields and the wording of failures are left out.
"""

import contextlib
import copy
import json
import re
import unittest.mock
import uuid
from dataclasses import dataclass
from urllib.parse import urlencode

import urllib3

from tests.support.control_plane import admin_token, ca_path
from tests.support.waiting import eventually

MERGE = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
APPLY = "application/apply-patch+yaml"
METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
AGGREGATED = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"

NAMESPACES = "/api/v1/namespaces"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
EITHER = unittest.mock.ANY  # As `expect`: any code will do, so long as both clusters give the same.
HOLD = "example.com/hold"
POD_SPEC = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "busybox"}]}
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}

_TIMES = {"creationTimestamp", "deletionTimestamp", "lastTransitionTime"}


def on_both(scenario):
    """Make a test of a function of an Api. Its own assertions hold on each cluster, too."""

    def test(request, fake_cluster):
        tag = uuid.uuid4().hex[:10]
        with Api(fake_cluster, tag) as fake:
            scenario(fake)
        with Api(request.getfixturevalue("real_cluster"), tag) as real:
            scenario(real)
        assert fake.transcript, "the scenario noted nothing"
        pairs = zip(normalised(fake.transcript), normalised(real.transcript), strict=True)
        differences = [line for said, truth in pairs for line in _differences(said[1], truth[1], truth[0])]
        assert not differences, "\n".join(["", *differences])

    return test


def _differences(fake, real, place):
    if isinstance(fake, dict) and isinstance(real, dict) and fake.get("code") == real.get("code"):
        for key in sorted({*fake, *real}):
            yield from _differences(fake.get(key, "absent"), real.get(key, "absent"), f"{place} .{key}")
    elif isinstance(fake, list) and isinstance(real, list) and len(fake) == len(real):
        for index, pair in enumerate(zip(fake, real, strict=True)):
            yield from _differences(*pair, f"{place} [{index}]")
    elif fake != real or type(fake) is not type(real):
        yield f"{place}: the fake has {fake!r:.400}, the real one {real!r:.400}"


def normalised(transcript):
    numbers = {}

    def walk(value, key=None):
        if isinstance(value, list):
            return [walk(item) for item in value]
        if isinstance(value, dict):
            if value.get("kind") == "Status":
                value = _without_wording(value)
            elif "items" in value and "metadata" in value:  # other tests move a list's version on
                value = {**value, "metadata": {**value["metadata"], "resourceVersion": None}}
            skipped = {"managedFields"} | {name for name in _TIMES if value.get(name) is None}
            return {name: walk(value[name], name) for name in sorted(value) if name not in skipped}
        if key in ("uid", "resourceVersion") and isinstance(value, str):
            seen = numbers.setdefault(key, {})
            return f"{key} {seen.setdefault(value, len(seen))}"
        if key in _TIMES:
            return re.sub(r"\d", "0", value)
        return bool(value) if key == "continue" else value

    return [(f"#{index} {label}", walk(said)) for index, (label, said) in enumerate(transcript)]


def _without_wording(status):
    status = {key: value for key, value in status.items() if key != "message"}
    if causes := status.get("details", {}).get("causes"):
        causes = sorted({(cause.get("reason", ""), cause.get("field", "")) for cause in causes})
        status["details"] = {**status["details"], "causes": causes}
    return status


def outline(obj):
    """For kinds whose body the real server fills with defaults: all but that body."""
    if obj.get("kind") == "Status":
        return obj
    metadata = {key: value for key, value in obj["metadata"].items() if key not in ("labels", "annotations")}
    return {"kind": obj.get("kind"), "apiVersion": obj.get("apiVersion"), "metadata": metadata}


def named(name, **metadata):
    return {"metadata": {"name": name, **metadata}}


def names(listed):
    return [item["metadata"]["name"] for item in listed["items"]]


def version_of(obj):
    return obj["metadata"]["resourceVersion"]


def nobody(**changes):
    """A reference to an owner that never existed."""
    return {"apiVersion": "v1", "kind": "ConfigMap", "name": "nobody", "uid": str(uuid.uuid4()), **changes}


def owner(obj, **options):
    identity = {key: obj["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": obj["apiVersion"], "kind": obj["kind"], **identity, **options}


@dataclass
class Answer:
    code: int
    body: object
    headers: dict

    def __getitem__(self, key):
        return self.body[key]


class Api:
    def __init__(self, cluster, tag):
        self.cluster = cluster
        self.namespace = f"test-{tag}"
        self.group = f"{self.namespace}.example.com"
        self.transcript = []
        self.config_maps = self.path("configmaps")
        self._cleanup = contextlib.ExitStack()
        secure = cluster.url.startswith("https")
        self._login = {"Authorization": f"Bearer {admin_token(cluster)}"} if secure else {}
        tls = {"ca_certs": ca_path(cluster)} if secure else {}
        self._pool = urllib3.connection_from_url(cluster.url, maxsize=8, retries=False, timeout=60, **tls)

    def __enter__(self):
        self._cleanup.callback(self._pool.close)
        assert self.send("POST", NAMESPACES, named(self.namespace)).code == 201
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def path(self, plural, api_version="v1"):
        return (
            f"/{'apis' if '/' in api_version else 'api'}/{api_version}/namespaces/{self.namespace}/{plural}"
        )

    def note(self, label, value):
        self.transcript.append((label, copy.deepcopy(value)))

    def afterwards(self, method, path, body=None, **options):
        self._cleanup.callback(self.send, method, path, body, **options)

    def open(
        self, method, path, body=None, *, content_type="application/json", accept="application/json", **query
    ):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {**self._login, "Accept": accept, "Content-Type": content_type}
        target = f"{path}?{urlencode(query)}" if query else path
        return self._pool.urlopen(method, target, data, headers, preload_content=False)

    def send(self, method, path, body=None, **options):
        """A request that stays out of the transcript."""
        response = self.open(method, path, body, **options)
        is_json = "json" in response.headers.get("Content-Type", "")
        text = response.data.decode()
        return Answer(response.status, json.loads(text) if is_json else text, response.headers)

    def call(self, method, path, body=None, *, expect=None, view=None, **options):
        answer = self.send(method, path, body, **options)
        assert answer.code == expect if expect else answer.code < 300, (self.cluster, answer)
        shown = view(answer.body) if view and answer.code < 300 else answer.body
        self.note(f"{method} {path} {body!r:.200}", {"code": answer.code, "body": shown})
        return answer.body

    def get(self, path, **options):
        return self.call("GET", path, **options)

    def post(self, path, body, **options):
        return self.call("POST", path, body, **options)

    def put(self, path, body, **options):
        return self.call("PUT", path, body, **options)

    def patch(self, path, body, content_type=MERGE, **options):
        return self.call("PATCH", path, body, content_type=content_type, **options)

    def apply(self, path, body, manager="test", **options):
        return self.patch(path, body, APPLY, fieldManager=manager, **options)

    def delete(self, path, body=None, **options):
        return self.call("DELETE", path, body, **options)

    def config_map(self, name, *owners, **metadata):
        return self.post(self.config_maps, named(name, ownerReferences=list(owners), **metadata))

    def release(self, path, **options):
        return self.patch(path, {"metadata": {"finalizers": None}}, **options)

    def wait_until_gone(self, path):
        eventually(lambda: self.send("GET", path).code == 404, timeout=60)

    def wait_for_collector(self, path):
        """The collector reads each resource in order: once it has taken this bait, it knows all before it."""
        bait = {"metadata": {"generateName": "bait-", "ownerReferences": [nobody()]}}
        self.wait_until_gone(f"{path}/{self.send('POST', path, bait)['metadata']['name']}")

    def watch(self, path, since=None, *, view=None, ignore=None, **options):
        """Open a watch, by default from now. An empty `since` names no resource version."""
        if since is None:
            since = version_of(self.send("GET", path, limit=1))

        def accepted():  # the real server says 429 while it fills a new kind's cache
            response = self.open("GET", path, watch="true", resourceVersion=since, **options)
            if response.status == 429:
                return response.drain_conn()
            assert response.status == 200, response.data
            return [response]

        (response,) = eventually(accepted)
        self._cleanup.callback(response.close)
        return Stream(self, response, view, ignore)

    def definition(self, plural="widgets", *versions, scope="Namespaced", **names):
        versions = [
            {
                "name": "v1",
                "served": True,
                "storage": not index,
                "schema": {"openAPIV3Schema": ANYTHING},
                **version,
            }
            for index, version in enumerate(versions or [{}])
        ]
        return {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{self.group}"},
            "spec": {
                "group": self.group,
                "scope": scope,
                "names": {"plural": plural, "kind": plural[:-1].title(), **names},
                "versions": versions,
            },
        }

    def install(self, crd):
        """Create a CRD for this test alone, and return the path of its objects once that is served."""
        self.post(CRDS, crd)
        self.afterwards("DELETE", f"{CRDS}/{crd['metadata']['name']}")
        spec = crd["spec"]
        path = self.path(spec["names"]["plural"], f"{self.group}/{spec['versions'][0]['name']}")
        if spec["scope"] == "Cluster":
            path = path.replace(f"/namespaces/{self.namespace}", "")
        for version in filter(lambda version: version["served"], spec["versions"]):
            # Version 0 is answered by the watch cache, which must be running before the test writes.
            served = path.replace(f"/{spec['versions'][0]['name']}/", f"/{version['name']}/")
            eventually(lambda served=served: self.send("GET", served, resourceVersion=0).code == 200)
        return path

    def widget(self, name, version="v1", **content):
        return {"apiVersion": f"{self.group}/{version}", "kind": "Widget", **named(name), **content}


class Stream:
    def __init__(self, api, response, view, ignore):
        self._api, self._view = api, view or (lambda obj: obj)
        self._incoming = (event for event in map(json.loads, response) if not (ignore and ignore(event)))
        self.events = []

    def read(self):
        """The next event, unnoted; None at a clean end."""
        return next(self._incoming, None)

    def expect(self, *expected):
        """The next events are exactly these, each written as "ADDED name"."""
        for wanted in expected:
            event = self.read()
            assert event, f"the watch ended before {wanted}"
            found = f"{event['type']} {event['object']['metadata'].get('name', '')}".strip()
            assert found == wanted, (self._api.cluster, event)
            self.events.append(event["object"])
            self._api.note(found, self._view(event["object"]))
        return self.events[-1]

    def expect_end(self):
        assert self.read() is None

    def expect_nothing_more(self):
        """For a watch on ConfigMaps: a marker written now is the next event."""
        marker = f"marker-{len(self._api.transcript)}"
        self._api.config_map(marker)
        self.expect(f"ADDED {marker}")
