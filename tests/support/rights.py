"""RBAC rules and requests as sets of single rights, and a proxy that has only some rights."""

import contextlib
import re
import uuid

import yaml

from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

RBAC = "rbac.authorization.k8s.io"
_PATH = re.compile(r"/(?:api|apis/([^/]+))/[^/]+(?:/namespaces/[^/]+)?/([^/]+)(?:/([^/]+)(/[^/]+)?)?")
_VERBS = {"GET": "get", "POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}


def rights_in(rules):
    """Return each right as a text such as "patch deployments.apps/scale". An object's name comes last."""
    return {
        _text(verb, group, resource, name)
        for rule in rules
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [""])
        for verb in rule["verbs"]
    }


def _text(verb, group, resource, name):
    plural, slash, subresource = resource.partition("/")
    return f"{verb} {plural}{'.' * bool(group)}{group}{slash}{subresource} {name}".strip()


def without(rules, right):
    singles = (
        {**rule, "resources": [resource], "verbs": [verb]}
        for rule in rules
        for resource in rule["resources"]
        for verb in rule["verbs"]
    )
    return [each for each in singles if rights_in([each]) != {right}]


def rights_used(requests, granted):
    """Return the right that each request asks for. It has a name only if `granted` has it with that name."""
    used = set()
    for request in list(requests):
        if found := _PATH.fullmatch(request.path):  # Any other request is for discovery.
            group, plural, name, subresource = found.groups("")
            verb = _VERBS[request.method]
            if verb == "get" and not name:
                verb = "watch" if request.is_watch else "list"
                name = request.query.get("fieldSelector", "").partition("metadata.name=")[2].split(",")[0]
            named = _text(verb, group, plural + subresource, name)
            used.add(named if named in granted else _text(verb, group, plural + subresource, ""))
    return used


@contextlib.contextmanager
def proxy_with_only(rules, cluster):
    """A FaultProxy whose requests reach `cluster` as a new ServiceAccount that has only these rules."""
    admin, name = cluster.client, f"account-{uuid.uuid4().hex[:10]}"
    kubeconfig = yaml.safe_load(cluster.kubeconfig_for("default", name).read_text())
    head = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": name}}
    # The server shows that the role has taken effect by allowing this URL, which nothing else uses.
    probe = {"nonResourceURLs": [f"/{name}"], "verbs": ["get"]}
    admin.create({**head, "kind": "ClusterRole", "rules": [*rules, probe]})
    subjects = [{"kind": "ServiceAccount", "namespace": "default", "name": name}]
    role = {"apiGroup": RBAC, "kind": "ClusterRole", "name": name}
    admin.create({**head, "kind": "ClusterRoleBinding", "subjects": subjects, "roleRef": role})
    asked = {
        "user": f"system:serviceaccount:default:{name}",
        "nonResourceAttributes": {"path": f"/{name}", "verb": "get"},
    }
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SubjectAccessReview",
        "metadata": {},
        "spec": asked,
    }
    eventually(lambda: admin.create(review).at("status.allowed"))
    with FaultProxy(cluster) as proxy:
        proxy._token = kubeconfig["users"][0]["user"]["token"]
        yield proxy
