"""Whichever field of a child is edited, one `ensure` restores it and keeps what others added.

Each edit is made as by `kubectl edit`: the object is read, changed and written back. Edits that the server
refuses, as of an immutable field, do not count. A seeded sample of each kind's edits is tried, and
INFORMER_DRIFT_EDITS=all tries every one. INFORMER_DRIFT_SEED chooses another sample.
"""

import copy
import os
import random
import re
from pathlib import Path

import pytest
import yaml

from informer import ApiError
from informer._model.resource import ResourceName, url_path
from informer._transport.channel import BlockingChannel, run_inline
from tests.support.operators import Async, Plain, Stage
from tests.support.waiting import eventually

CASES = yaml.safe_load(Path(__file__).with_name("realistic.yaml").read_text())
EDITS = os.environ.get("INFORMER_DRIFT_EDITS", "3")
SEED = os.environ.get("INFORMER_DRIFT_SEED", "1")
THEIR_METADATA = {"metadata": {"labels": {"theirs": "stays"}, "annotations": {"example.com/theirs": "stays"}}}

# A value can be edited into any other of its group.
CHOICES = [
    ["TCP", "UDP"],
    ["ClusterIP", "NodePort", "LoadBalancer"],
    ["None", "ClientIP", "NoneOnDryRun"],
    ["Local", "Cluster"],
    ["Recreate", "RollingUpdate", "OnDelete"],
    ["IfNotPresent", "Always", "Never", "OnFailure"],
    ["ClusterFirst", "Default"],
    ["RuntimeDefault", "Unconfined"],
    ["NoSchedule", "NoExecute"],
    ["DoNotSchedule", "ScheduleAnyway"],
    ["Retain", "Delete"],
    ["Forbid", "Replace"],
    ["Prefix", "Exact"],
    ["Ignore", "Fail"],
    ["CREATE", "UPDATE"],
    ["Directory", "File"],
    ["Group", "User"],
    ["metadata.name", "metadata.uid"],
]
# Edits of several fields of one map together, such as to another arm of a union. None removes a field.
SWITCHES = {
    "value": [{"value": None, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}],
    "valueFrom": [{"valueFrom": None, "value": "plain"}],
    "secretKeyRef": [{"secretKeyRef": None, "configMapKeyRef": {"name": "other", "key": "other"}}],
    "configMapRef": [{"configMapRef": None, "secretRef": {"name": "other"}}],
    "httpGet": [{"httpGet": None, "tcpSocket": {"port": 1}}, {"httpGet": None, "grpc": {"port": 1}}],
    "tcpSocket": [
        {"tcpSocket": None, "httpGet": {"port": 1}},
        {"tcpSocket": None, "exec": {"command": ["x"]}},
    ],
    "exec": [{"exec": None, "httpGet": {"port": 1}}],
    "configMap": [{"configMap": None, "secret": {"secretName": "other"}}],
    "secret": [{"secret": None, "emptyDir": {}}],
    "emptyDir": [{"emptyDir": None, "persistentVolumeClaim": {"claimName": "other"}}],
    "hostPath": [{"hostPath": None, "emptyDir": {}}],
    "subPath": [{"subPath": None, "subPathExpr": "$(POD)"}],
    "minAvailable": [{"minAvailable": None, "maxUnavailable": 1}],
    "maxReplicas": [{"maxReplicas": 20, "minReplicas": 10}],
    "number": [{"number": None, "name": "other"}],
    "containerPort": [{"protocol": "SCTP"}, {"containerPort": 999, "hostPort": 999}],
    "port": [{"protocol": "SCTP"}],
    "limits": [{"limits": {"cpu": "2", "memory": "2Gi"}, "requests": {"cpu": "1", "memory": "1Gi"}}],
    "allowPrivilegeEscalation": [{"allowPrivilegeEscalation": True, "privileged": True}],
    "operator": [{"operator": "Exists", "value": None}],
    "service": [
        {"service": None, "url": "https://127.0.0.1:1/check"},
        {"service": None, "resource": {"apiGroup": "example.com", "kind": "Bucket", "name": "other"}},
    ],
    "binaryData": [{"binaryData": None, "data": {"logo": "text", "theirs": "stays"}}],
    "type": [
        {"type": "Localhost", "localhostProfile": "other"},
        {"type": "OnDelete", "rollingUpdate": None},
        {
            "type": "LoadBalancer",
            "loadBalancerSourceRanges": ["10.0.0.0/8"],
            "externalTrafficPolicy": "Local",
        },
        {"type": "ClusterIP", "loadBalancerSourceRanges": None},
        {"type": "ExternalName", "externalName": "example.com", "loadBalancerSourceRanges": None},
    ],
}


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1]
    if not isinstance(value, str):
        return []
    if choices := [each for group in CHOICES if value in group for each in group if each != value]:
        return choices
    if value.endswith("=") or value == "AAEC":
        return ["ZWRpdGVk"]
    return [
        re.sub(r"\d", lambda digit: str(int(digit[0]) % 8 + 1), value, count=1)
        if re.search(r"\d", value)
        else f"{value}x"
    ]


def edits_of(value, path=()):
    """Yields (path of a map or list, changes to its members), for every field at any depth."""
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for step, member in members:
        if (*path, step) in [("apiVersion",), ("kind",)]:
            continue
        if (*path, step) != ("metadata",):
            yield from ((path, {step: other}) for other in [None, *other_values(member)])
        yield from ((path, switch) for switch in SWITCHES.get(step, ()))
        yield from edits_of(member, (*path, step))


def edited(stored, body, path, changes):
    """Returns `stored` with the changes. List positions refer to `body`, since others may move items."""

    def step_in(place, wanted, step):
        if isinstance(place, dict):
            return step
        return next(at for at, each in enumerate(place) if contains(each, wanted[step]))

    result = place = copy.deepcopy(stored)
    for step in path:
        place, body = place[step_in(place, body, step)], body[step]
    for step, value in changes.items():
        at = step_in(place, body, step)
        if value is not None:
            place[at] = value
        elif isinstance(place, list) or at in place:
            del place[at]
    return result


def contains(stored, wanted):
    if isinstance(wanted, dict):
        return isinstance(stored, dict) and all(
            contains(stored.get(name), each) for name, each in wanted.items()
        )
    if isinstance(wanted, list):
        return all(any(contains(item, each) for item in stored or ()) for each in wanted)
    return stored == wanted


def strategic_patch(client, resource, obj, patch):
    call, path = client._rest.call(BlockingChannel), url_path(resource, obj.namespace or "", obj.name)
    return run_inline(call.write("PATCH", resource, path, patch, "application/strategic-merge-patch+json"))


def surviving(value, stored):
    """Returns the part of `value` that is still in `stored`, since an edit can remove what others added."""
    if isinstance(value, dict):
        parts = {name: surviving(each, stored[name]) for name, each in value.items() if name in stored}
        return {name: each for name, each in parts.items() if each is not None}
    if isinstance(value, list):
        return [each for each in value if contains(stored, [each])]
    return value if value == stored else None


def runs():
    """The whole sweep tries each kind both ways. A sample alternates between the two ways."""
    for number, case in enumerate(CASES):
        for way in (Plain, Async) if EDITS == "all" else [(Plain, Async)[number % 2]]:
            yield pytest.param(case, way, id=f"{case['body']['kind']}-{number}-{way.__name__.lower()}")


@pytest.mark.parametrize(("case", "way"), list(runs()))
def test_one_ensure_undoes_an_edit_keeps_what_others_added_and_then_sends_nothing(real_cluster, case, way):
    template, client = case["body"], real_cluster.client
    edits = list(edits_of(template))
    random.Random(f"{SEED} {way.__name__}").shuffle(edits)
    spelling = ResourceName.of_kind(template["apiVersion"], template["kind"])
    resource = run_inline(client._rest.call(BlockingChannel).resolve(spelling))
    tried, faults = 0, []

    with Stage(real_cluster, way) as stage:
        children = stage.informer(resource) if resource.namespaced else stage.factory.informer(resource)
        operator, owner = stage.start(None, children), client.get("namespaces", stage.namespace)

        def ensure_once_cache_shows(obj, body):
            eventually(
                lambda: (cached := children.get(obj.key)) and cached.resource_version == obj.resource_version
            )
            return operator.call("ensure", body, owner)

        def fault_after(edit, body, child):
            """Returns what went wrong, or None."""
            before = client.update(edited(child.to_dict(), body, *edit))
            try:
                after = ensure_once_cache_shows(before, body)
            except ApiError as error:
                return str(error)
            stored = client.get(resource, after.name, after.namespace)
            if not contains(stored.to_dict(), template):
                return "the body's value is not back"
            for theirs in (THEIR_METADATA, case.get("others", {})):
                if not contains(stored.to_dict(), surviving(theirs, before.to_dict())):
                    return "what others added is gone"
            requests = len(stage.proxy.requests)
            ensure_once_cache_shows(stored, body)
            return None if stage.proxy.requests[requests:] == [] else "the next ensure sent a request"

        child = None
        for number, edit in enumerate(edits):
            if child is None:
                metadata = {"name": f"{stage.namespace}-{number}", "namespace": stage.namespace}
                body = {**template, "metadata": template.get("metadata", {}) | metadata}
                child = operator.call("ensure", body, owner)
                for theirs in (THEIR_METADATA, case.get("others", {})):
                    child = strategic_patch(client, resource, child, theirs)
            try:
                client.update(edited(child.to_dict(), body, *edit), dry_run=True)
            except ApiError:
                continue
            if fault := fault_after(edit, body, child):
                faults.append(f"{edit}: {fault}")
            client.delete(child)
            child, tried = None, tried + 1
            if str(tried) == EDITS:
                break
        if child is not None:
            client.delete(child)

    assert tried > 0
    assert not faults, "\n".join(faults)
