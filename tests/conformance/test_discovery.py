from tests.conformance.harness import AGGREGATED, on_both
from tests.support.waiting import eventually

APIS = {
    "v1": "configmaps endpoints events limitranges namespaces nodes persistentvolumeclaims persistentvolumes "
    "pods podtemplates replicationcontrollers resourcequotas secrets serviceaccounts services",
    "apps/v1": "controllerrevisions daemonsets deployments replicasets statefulsets",
    "apiextensions.k8s.io/v1": "customresourcedefinitions",
    "autoscaling/v2": "horizontalpodautoscalers",
    "batch/v1": "cronjobs jobs",
    "coordination.k8s.io/v1": "leases",
    "discovery.k8s.io/v1": "endpointslices",
    "events.k8s.io/v1": "events",
    "networking.k8s.io/v1": "ingressclasses ingresses networkpolicies",
    "policy/v1": "poddisruptionbudgets",
    "rbac.authorization.k8s.io/v1": "clusterrolebindings clusterroles rolebindings roles",
    "storage.k8s.io/v1": "storageclasses",
}


def aggregated(api):
    """The resources of each API version, by name."""
    found = {}
    for root in ("/api", "/apis"):
        answer = api.send("GET", root, accept=f"{AGGREGATED},application/json")
        assert answer.headers["Content-Type"] == AGGREGATED
        assert answer["kind"] == "APIGroupDiscoveryList"
        for group in answer["items"]:
            for version in group["versions"]:
                name = f"{group['metadata'].get('name', '')}/{version['version']}".lstrip("/")
                found[name] = {resource["resource"]: resource for resource in version.get("resources", ())}
    return found


def legacy(api, api_version):
    answer = api.send("GET", f"/apis/{api_version}" if "/" in api_version else "/api/v1")
    assert answer["groupVersion"] == api_version
    return {
        resource["name"]: {key: value for key, value in resource.items() if key != "storageVersionHash"}
        for resource in answer["resources"]
    }


@on_both
def test_aggregated_discovery_describes_the_built_in_kinds(api):
    found = aggregated(api)
    for api_version, plurals in APIS.items():
        for plural in plurals.split():
            resource = found[api_version][plural]
            served = [
                each
                for each in resource.pop("subresources", ())
                if each["subresource"] in ("status", "scale")
            ]
            api.note(plural, {**resource, "subresources": served})


@on_both
def test_legacy_discovery_describes_the_built_in_kinds(api):
    assert api.send("GET", "/api")["versions"] == ["v1"]
    groups = {group["preferredVersion"]["groupVersion"] for group in api.send("GET", "/apis")["groups"]}
    assert groups >= set(APIS) - {"v1"}
    api.get("/apis/apps")
    for api_version, plurals in APIS.items():
        found = legacy(api, api_version)
        for plural in plurals.split():
            api.note(plural, [found[plural], found.get(f"{plural}/status"), found.get(f"{plural}/scale")])


@on_both
def test_the_server_tells_its_version_and_health(api):
    version = api.send("GET", "/version").body
    assert version["gitVersion"].startswith(f"v{version['major']}.{version['minor']}.")
    assert api.get("/readyz", accept="*/*") == "ok"


@on_both
def test_a_crd_appears_with_its_served_versions_in_order_of_preference(api):
    versions = [{"name": name} for name in ("v1beta1", "v2alpha1", "v1", "odd", "v1beta2")]
    scale = {"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"}
    versions[2]["subresources"] = {"status": {}, "scale": scale}
    unserved = {"name": "v3", "served": False}
    api.install(api.definition("widgets", *versions, unserved, shortNames=["wd"], categories=["toys"]))

    def listed():
        return [name for name in aggregated(api) if name.startswith(api.group)]

    order = [f"{api.group}/{name}" for name in ("v1", "v1beta2", "v1beta1", "v2alpha1", "odd")]
    eventually(lambda: listed() == order and aggregated(api)[order[0]])
    eventually(lambda: all(api.send("GET", f"/apis/{name}").code == 200 for name in order))
    api.note("aggregated", aggregated(api)[f"{api.group}/v1"])
    api.note("legacy", legacy(api, f"{api.group}/v1"))
    api.get(f"/apis/{api.group}")
    api.get(f"/apis/{api.group}/v3", expect=404)


@on_both
def test_paths_that_nothing_serves_are_not_found(api):
    for path in (
        "/apis/nowhere.example.com",
        "/apis/nowhere.example.com/v1",
        "/apis/nowhere.example.com/v1/things",
        "/api/v1/things",
        "/apis/apps/v1/things",
        "/api/v1/namespaces/default/nodes",
        f"{api.config_maps}/a/status",
    ):
        api.get(path, expect=404)
