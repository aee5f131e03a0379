"""The paths that describe the server: discovery, version, health, and as much OpenAPI as kubectl needs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from informer.testing._fake.kinds import NAMESPACES, SCALE, Document, Kind, is_lacking
from informer.testing._fake.messages import ApiReply, ApiRequest, Failure, NoSuchPath, cannot_imitate
from informer.testing._fake.patching import patch_types

_AGGREGATED = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
_VERSION = {
    "major": "1",
    "minor": "34",
    "gitVersion": "v1.34.3+fake",
    "gitCommit": "",
    "gitTreeState": "clean",
    "buildDate": "1970-01-01T00:00:00Z",
    "goVersion": "",
    "compiler": "",
    "platform": "fake",
}
_SCALE_BODY = {"group": SCALE.group, "version": SCALE.version, "kind": SCALE.kind}

# Kinds by group and then by version. A group's preferred version is first.
Groups = dict[str, dict[str, list[Kind]]]


def describe(request: ApiRequest, served: Iterable[Kind]) -> ApiReply:
    """Answer a request whose path names no resource."""
    if request.method not in ("GET", "HEAD"):
        raise Failure(405, "the server does not allow this method on the requested resource", details={})
    groups = _grouped(served)
    aggregated = any(
        set(_AGGREGATED.split(";")) <= set(option.split(";"))
        for option in request.accept.replace(" ", "").split(",")
    )
    match request.path.strip("/").split("/"):
        case ["version"]:
            return ApiReply(200, _VERSION)
        case ["healthz" | "livez" | "readyz"]:
            return ApiReply(200, b"ok", "text/plain; charset=utf-8")
        case ["api" | "apis" as root] if aggregated:
            chosen = {name: versions for name, versions in groups.items() if bool(name) == (root == "apis")}
            return ApiReply(200, _aggregated(chosen), _AGGREGATED)
        case ["api"]:
            return ApiReply(
                200, {"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}
            )
        case ["apis"]:
            listed = [_group(name, versions) for name, versions in groups.items() if name]
            return ApiReply(200, {"kind": "APIGroupList", "apiVersion": "v1", "groups": listed})
        case ["apis", name] if name in groups:
            return ApiReply(200, {"kind": "APIGroup", "apiVersion": "v1", **_group(name, groups[name])})
        case ["api", "v1"]:
            return ApiReply(200, _resource_list(groups[""]["v1"]))
        case ["apis", name, version] if version in groups.get(name, ()):
            return ApiReply(200, _resource_list(groups[name][version]))
        case ["apis", name, version] if is_lacking(f"{name}/{version}", "*"):
            raise cannot_imitate(f"the API {name}/{version}")
        case ["openapi", "v2"]:
            # An empty body is a valid protobuf message. kubectl finds no schema in it, and so leaves
            # validation to the server.
            return ApiReply(200, b"", "application/octet-stream")
        case ["openapi", "v3"]:
            roots = {_root(kinds[0]) for versions in groups.values() for kinds in versions.values()}
            return ApiReply(
                200, {"paths": {r: {"serverRelativeURL": f"/openapi/v3/{r}"} for r in sorted(roots)}}
            )
        case ["openapi", "v3", "api", "v1"]:
            return ApiReply(200, _openapi(groups[""]["v1"]))
        case ["openapi", "v3", "apis", name, version] if version in groups.get(name, ()):
            return ApiReply(200, _openapi(groups[name][version]))
        case ["metrics" | "logs" | "debug" | "openid" | ".well-known", *_]:
            raise cannot_imitate(request.path)
    raise NoSuchPath


def subresources(kind: Kind) -> dict[str, list[str]]:
    """Return the verbs of each subresource that the fake serves for a kind."""
    found = {"finalize": ["update"]} if kind is NAMESPACES else {}
    served = {"status": kind.has_status, "scale": bool(kind.scale)}
    # The real server sorts the subresources of built-in kinds only.
    names = served if kind.custom else sorted(served)
    return found | {name: ["get", "patch", "update"] for name in names if served[name]}


def _grouped(served: Iterable[Kind]) -> Groups:
    groups: Groups = {}
    for kind in served:
        groups.setdefault(kind.group, {}).setdefault(kind.version, []).append(kind)
    return {
        name: {version: versions[version] for version in sorted(versions, key=_preference)}
        for name, versions in groups.items()
    }


def _preference(version: str) -> tuple[int, int, int, str]:
    """The sort key that puts a group's preferred version first.

    Stable versions come before beta and alpha ones, and higher numbers before lower ones. Names of any other
    form come last, in alphabetical order.
    """
    found = re.fullmatch(r"v(\d+)(?:(beta|alpha)(\d+))?", version)
    if not found:
        return 3, 0, 0, version
    return (None, "beta", "alpha").index(found[2]), -int(found[1]), -int(found[3] or 0), ""


def _root(kind: Kind) -> str:
    return f"apis/{kind.api_version}" if kind.group else "api/v1"


def _aliases(kind: Kind) -> Document:
    aliases = {"shortNames": kind.short_names, "categories": kind.categories}
    return {key: names for key, names in aliases.items() if names}


def _group(name: str, versions: Iterable[str]) -> Document:
    listed = [{"groupVersion": f"{name}/{version}", "version": version} for version in versions]
    return {"name": name, "versions": listed, "preferredVersion": listed[0]}


def _resource_list(kinds: list[Kind]) -> Document:
    resources = []
    for kind in kinds:
        common = {"namespaced": kind.namespaced, "kind": kind.kind}
        resources.append(
            {"name": kind.plural, "singularName": kind.singular, "verbs": kind.verbs}
            | common
            | _aliases(kind)
        )
        for name, verbs in subresources(kind).items():
            entry = {"name": f"{kind.plural}/{name}", "singularName": "", "verbs": verbs, **common}
            resources.append(entry | _SCALE_BODY if name == "scale" else entry)
    return {
        "kind": "APIResourceList",
        "apiVersion": "v1",
        "groupVersion": kinds[0].api_version,
        "resources": resources,
    }


def _aggregated(groups: Groups) -> Document:
    """Build the aggregated discovery document, which lists the resources of all groups in one reply."""
    items = [
        {
            "metadata": {"name": name} if name else {},
            "versions": [
                {"version": version, "resources": list(map(_resource, kinds)), "freshness": "Current"}
                for version, kinds in versions.items()
            ],
        }
        for name, versions in groups.items()
    ]
    return {
        "kind": "APIGroupDiscoveryList",
        "apiVersion": "apidiscovery.k8s.io/v2",
        "metadata": {},
        "items": items,
    }


def _resource(kind: Kind) -> Document:
    """Describe one kind for aggregated discovery."""
    # The real server leaves the group and version out for its built-in kinds.
    group, version = (kind.group, kind.version) if kind.custom else ("", "")
    response = {"group": group, "version": version, "kind": kind.kind}
    resource = {
        "resource": kind.plural,
        "responseKind": response,
        "scope": "Namespaced" if kind.namespaced else "Cluster",
        "singularResource": kind.singular,
        "verbs": kind.verbs,
        **_aliases(kind),
    }
    if found := subresources(kind):
        resource["subresources"] = [
            {
                "subresource": name,
                "responseKind": _SCALE_BODY if name == "scale" else response,
                "verbs": verbs,
            }
            for name, verbs in found.items()
        ]
    return resource


def _openapi(kinds: list[Kind]) -> Document:
    """Build an OpenAPI document that has no schemas.

    kubectl learns from it that the server validates fields, and which types of patch each kind takes.
    """
    paths = {}
    for kind in kinds:
        scope = "namespaces/{namespace}/" if kind.namespaced else ""
        identity = {"group": kind.group, "version": kind.version, "kind": kind.kind}
        paths[f"/{_root(kind)}/{scope}{kind.plural}/{{name}}"] = {
            "patch": {
                "x-kubernetes-group-version-kind": identity,
                "parameters": [{"name": "fieldValidation", "in": "query", "schema": {"type": "string"}}],
                "requestBody": {"content": {media_type: {} for media_type in patch_types(kind)}},
                "responses": {"200": {"description": "OK"}},
            }
        }
    return {
        "openapi": "3.0.0",
        "info": {"title": "FakeCluster", "version": _VERSION["gitVersion"]},
        "paths": paths,
        "components": {"schemas": {}},
    }
