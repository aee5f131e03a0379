"""The kinds that the fake serves: their names, and where each departs from the common rules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from informer._model.validation import split_api_version

Document = dict[str, Any]  # A decoded JSON object.


@dataclass(frozen=True, eq=False)
class Kind:
    """One resource at one version."""

    group: str
    version: str
    kind: str
    plural: str
    singular: str
    list_kind: str
    namespaced: bool = True
    short_names: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    has_status: bool = False  # True if the kind has a status subresource.
    # The steps to each field that the scale subresource reads, under the names that a CRD gives them, such
    # as "specReplicasPath". It is empty if the kind has no such subresource.
    scale: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    has_generation: bool = False
    fields: tuple[str, ...] = ()  # The top-level fields of a built-in kind. All others are dropped.
    # Maps each field name that a field selector may use to the field's dotted path in the object.
    selectable: Mapping[str, str] = field(default_factory=dict)
    name_rule: str = "subdomain"
    put_creates: bool = False  # True if an update creates an object that does not exist.
    put_needs_version: bool = False  # True if an update must give a resourceVersion.
    delete_returns_object: bool = False  # If False, a finished delete is answered with a Status.
    orphans_by_default: bool = False  # True if a delete with no propagation policy orphans the dependents.
    custom: bool = False
    terminating: bool = False  # True while the kind's CRD is being deleted.
    schema: Document | None = None
    storage_version: str = ""  # The apiVersion at which a custom object is stored.
    # The schema of each version, by apiVersion.
    schemas: Mapping[str, Document] = field(default_factory=dict)
    stored_as: str = ""  # The name of another resource, if both serve the same objects.

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def name(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural

    @property
    def table(self) -> str:
        """The key in `Store.tables` under which this kind's objects are kept."""
        return self.stored_as or self.name

    @property
    def verbs(self) -> list[str]:
        """The verbs that discovery lists, in the real server's order."""
        if self.terminating:
            return ["delete", "deletecollection", "get", "list", "watch"]
        if self.custom:
            return ["delete", "deletecollection", "get", "list", "patch", "create", "update", "watch"]
        verbs = ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"]
        return [verb for verb in verbs if verb != "deletecollection" or self.name != "namespaces"]


def _kind(
    api_version: str,
    kind: str,
    plural: str,
    short: str = "",
    *,
    fields: str = "spec status",
    select: str = "",
    **traits: Any,
) -> Kind:
    """Describe a built-in kind. `short`, `fields` and `select` hold words that are separated by spaces.

    Each word of `select` is a name that a field selector may use. It is written `name=path` if the field is
    at another path in the object.
    """
    group, version = split_api_version(api_version)
    labels = (entry.partition("=") for entry in select.split())
    return Kind(
        group,
        version,
        kind,
        plural,
        kind.lower(),
        f"{kind}List",
        short_names=tuple(short.split()),
        fields=tuple(fields.split()),
        has_status="status" in fields.split(),
        selectable={label: path or label for label, _, path in labels},
        **traits,
    )


def _workload(api_version: str, kind: str, short: str = "", **traits: Any) -> Kind:
    return _kind(
        api_version, kind, f"{kind.lower()}s", short, has_generation=True, categories=("all",), **traits
    )


def _rbac(kind: str, fields: str) -> Kind:
    return _kind(
        "rbac.authorization.k8s.io/v1",
        kind,
        f"{kind.lower()}s",
        fields=fields,
        namespaced=not kind.startswith("Cluster"),
        name_rule="segment",
        put_creates=True,
    )


NAME_LABEL = "kubernetes.io/metadata.name"  # Every Namespace has its name in this label.
_REFERENCE = ("kind", "namespace", "name", "uid", "apiVersion", "resourceVersion", "fieldPath")
_SCALABLE = {
    "specReplicasPath": ("spec", "replicas"),
    "statusReplicasPath": ("status", "replicas"),
    "labelSelectorPath": ("spec", "selector"),
}

SCALE = _kind("autoscaling/v1", "Scale", "scale")  # This is only the body of a subresource.
NAMESPACES = _kind(
    "v1", "Namespace", "namespaces", "ns", select="status.phase", namespaced=False, name_rule="label"
)
PODS = _workload(
    "v1",
    "Pod",
    "po",
    select="spec.nodeName spec.restartPolicy spec.schedulerName spec.serviceAccountName spec.hostNetwork "
    "status.phase status.podIP status.nominatedNodeName",
    delete_returns_object=True,
)
EVENTS = _kind(
    "v1",
    "Event",
    "events",
    "ev",
    fields="involvedObject reason message source firstTimestamp lastTimestamp count type eventTime series "
    "action related reportingComponent reportingInstance",
    select="reason type reportingComponent source=source.component "
    + " ".join(f"involvedObject.{name}" for name in _REFERENCE),
    name_rule="segment",
    put_creates=True,
)
NEW_EVENTS = replace(
    _kind(
        "events.k8s.io/v1",
        "Event",
        "events",
        "ev",
        select="reason type reportingController=reportingComponent "
        + " ".join(f"regarding.{name}=involvedObject.{name}" for name in _REFERENCE),
        put_creates=True,
        stored_as="events",
    ),
    fields=EVENTS.fields,
    has_status=False,
)
DEFINITIONS = _kind(
    "apiextensions.k8s.io/v1",
    "CustomResourceDefinition",
    "customresourcedefinitions",
    "crd crds",
    namespaced=False,
    categories=("api-extensions",),
    has_generation=True,
    put_needs_version=True,
)

# fmt: off
BUILT_IN = (
    _kind("v1", "ConfigMap", "configmaps", "cm", fields="data binaryData immutable"),
    _kind("v1", "Endpoints", "endpoints", "ep", fields="subsets", put_creates=True),
    EVENTS,
    _kind("v1", "LimitRange", "limitranges", "limits", fields="spec", put_creates=True),
    NAMESPACES,
    _kind("v1", "Node", "nodes", "no", select="spec.unschedulable", namespaced=False),
    _kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims", "pvc", delete_returns_object=True),
    _kind("v1", "PersistentVolume", "persistentvolumes", "pv", namespaced=False, delete_returns_object=True),
    PODS,
    _kind("v1", "PodTemplate", "podtemplates", fields="template", has_generation=True,
          delete_returns_object=True),
    _workload("v1", "ReplicationController", "rc", select="status.replicas", orphans_by_default=True,
              scale=_SCALABLE),
    _kind("v1", "ResourceQuota", "resourcequotas", "quota", delete_returns_object=True),
    _kind("v1", "Secret", "secrets", fields="data stringData type immutable", select="type"),
    _kind("v1", "ServiceAccount", "serviceaccounts", "sa", delete_returns_object=True,
          fields="secrets imagePullSecrets automountServiceAccountToken"),
    _kind("v1", "Service", "services", "svc", select="spec.clusterIP spec.type", categories=("all",),
          name_rule="service", put_creates=True, delete_returns_object=True),
    _kind("apps/v1", "ControllerRevision", "controllerrevisions", fields="data revision"),
    _workload("apps/v1", "DaemonSet", "ds"),
    _workload("apps/v1", "Deployment", "deploy", scale=_SCALABLE),
    _workload("apps/v1", "ReplicaSet", "rs", select="status.replicas", scale=_SCALABLE),
    _workload("apps/v1", "StatefulSet", "sts", name_rule="label", scale=_SCALABLE),
    NEW_EVENTS,
    _kind("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers", "hpa",
          categories=("all",)),
    _workload("batch/v1", "CronJob", "cj"),
    _workload("batch/v1", "Job", select="status.successful=status.succeeded", orphans_by_default=True),
    _kind("networking.k8s.io/v1", "IngressClass", "ingressclasses", fields="spec", namespaced=False,
          has_generation=True),
    _kind("networking.k8s.io/v1", "Ingress", "ingresses", "ing", has_generation=True),
    _kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies", "netpol", fields="spec",
          has_generation=True),
    _kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", "pdb", has_generation=True,
          name_rule="segment", put_needs_version=True),
    _rbac("ClusterRoleBinding", "subjects roleRef"),
    _rbac("ClusterRole", "rules aggregationRule"),
    _rbac("RoleBinding", "subjects roleRef"),
    _rbac("Role", "rules"),
    _kind("storage.k8s.io/v1", "StorageClass", "storageclasses", "sc", namespaced=False,
          fields="provisioner parameters reclaimPolicy mountOptions allowVolumeExpansion volumeBindingMode "
          "allowedTopologies", delete_returns_object=True),
    DEFINITIONS,
    _kind("coordination.k8s.io/v1", "Lease", "leases", fields="spec", put_creates=True,
          put_needs_version=True),
    _kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices", fields="addressType endpoints ports",
          has_generation=True),
)
# fmt: on

# The resources that every real server has and the fake lacks. A request for one of them gets a 501, because a
# 404 would be a wrong answer. "*" stands for all resources of an API version.
_LACKING = {
    "v1": "bindings componentstatuses",
    "admissionregistration.k8s.io/v1": "*",
    "apiregistration.k8s.io/v1": "*",
    "authentication.k8s.io/v1": "*",
    "authorization.k8s.io/v1": "*",
    "autoscaling/v1": "*",
    "certificates.k8s.io/v1": "*",
    "flowcontrol.apiserver.k8s.io/v1": "*",
    "networking.k8s.io/v1": "ipaddresses servicecidrs",
    "node.k8s.io/v1": "*",
    "resource.k8s.io/v1": "*",
    "scheduling.k8s.io/v1": "*",
    "storage.k8s.io/v1": "csidrivers csinodes csistoragecapacities volumeattachments volumeattributesclasses",
}


def is_lacking(api_version: str, plural: str) -> bool:
    """Whether every real server has this resource, and the fake does not."""
    return not {"*", plural}.isdisjoint(_LACKING.get(api_version, "").split())


def kinds_defined_by(crd: Document) -> list[Kind]:
    """Return a Kind for each version of a CRD, whether or not that version is served."""
    spec, names = crd["spec"], crd["spec"]["names"]
    versions = {f"{spec['group']}/{version['name']}": version for version in spec["versions"]}
    schemas = {name: version["schema"]["openAPIV3Schema"] for name, version in versions.items()}
    return [
        Kind(
            spec["group"],
            version["name"],
            names["kind"],
            names["plural"],
            names["singular"],
            names["listKind"],
            namespaced=spec["scope"] == "Namespaced",
            short_names=tuple(names.get("shortNames", ())),
            categories=tuple(names.get("categories", ())),
            has_status="status" in version.get("subresources", {}),
            scale={
                name: tuple(path.split(".")[1:])
                for name, path in version.get("subresources", {}).get("scale", {}).items()
                if path
            },
            has_generation=True,
            selectable={
                entry["jsonPath"][1:]: entry["jsonPath"][1:] for entry in version.get("selectableFields", ())
            },
            put_needs_version=True,
            custom=True,
            terminating="deletionTimestamp" in crd["metadata"],
            schema=schemas[api_version],
            storage_version=next(name for name in versions if versions[name]["storage"]),
            schemas=schemas,
        )
        for api_version, version in versions.items()
    ]
