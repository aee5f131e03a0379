"""Seeded objects that differ from each other as those of a real cluster do."""

from __future__ import annotations

import base64
import random
import time
import uuid
from typing import Any

Json = dict[str, Any]

NAMESPACES = [f"team-{number}" for number in range(10)]
GROUP = "bench.example.com"
PODS_PER_NODE = 30
_WORKLOADS = 400
_NOUNS = ("cart", "search", "billing", "ledger", "mail", "media", "auth", "feed", "geo", "stock", "quote")
_ROLES = ("api", "worker", "web", "cache", "sync", "gateway", "indexer", "exporter")
_SETTINGS = ("URL", "TIMEOUT", "POOL_SIZE", "REGION", "TOPIC", "BUCKET", "KEY_ID", "MODE")


def suffix(rng: random.Random, length: int) -> str:
    return "".join(rng.choices("bcdfghjklmnpqrstvwxz2456789", k=length))


def uid(rng: random.Random) -> str:
    return str(uuid.UUID(bytes=rng.randbytes(16), version=4))


def address(rng: random.Random) -> str:
    return "10.{}.{}.{}".format(*(rng.randint(1, 254) for _ in range(3)))


def container_id(rng: random.Random) -> str:
    return f"containerd://{rng.randbytes(32).hex()}"


def node(number: int) -> str:
    return f"pool-{number % 7}-{suffix(random.Random(number), 8)}"


def _timestamp(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _container(rng: random.Random, name: str) -> Json:
    port = rng.choice((80, 3000, 8080, 8443, 9090))
    settings = {f"{rng.choice(_NOUNS).upper()}_{rng.choice(_SETTINGS)}" for _ in range(rng.randint(1, 7))}
    container: Json = {
        "name": name,
        "image": f"images.example.com/{name}:{rng.randint(0, 9)}.{rng.randint(0, 40)}.{rng.randint(0, 9)}",
        "ports": [{"name": "http", "containerPort": port}],
        "env": [{"name": key, "value": suffix(rng, rng.randint(2, 24))} for key in sorted(settings)],
        "resources": {
            "requests": {"cpu": f"{rng.randint(1, 40) * 25}m", "memory": f"{rng.randint(1, 15) * 64}Mi"},
            "limits": {"memory": f"{rng.randint(1, 8)}Gi"},
        },
    }
    if rng.random() < 0.6:
        container["readinessProbe"] = {"httpGet": {"path": "/ready", "port": port}}
    return container


def pod(number: int, total: int) -> tuple[Json, Json]:
    """A Pod as a ReplicaSet makes it, and its status as a kubelet reports it."""
    workload = number % _WORKLOADS
    shared, own = random.Random(f"workload {workload}"), random.Random(f"pod {number}")
    app, revision = f"{shared.choice(_NOUNS)}-{shared.choice(_ROLES)}-{workload}", suffix(shared, 10)
    containers = [_container(shared, name) for name in [app, "sidecar"][: 1 + (shared.random() < 0.2)]]
    volume = f"kube-api-access-{suffix(own, 5)}"
    for container in containers:
        mount = {"name": volume, "readOnly": True}
        container["volumeMounts"] = [mount | {"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}]
    sources = [
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{app}-{revision}", "uid": uid(shared)}
    body = {
        "metadata": {
            "name": f"{app}-{revision}-{suffix(own, 5)}",
            "generateName": f"{app}-{revision}-",
            "namespace": NAMESPACES[workload % len(NAMESPACES)],
            "labels": {"app": app, "pod-template-hash": revision, "tier": shared.choice(_ROLES)},
            "annotations": {"checksum/config": shared.randbytes(32).hex()},
            "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
        },
        "spec": {
            "nodeName": node(own.randrange(total // PODS_PER_NODE + 1)),
            "serviceAccountName": app,
            "containers": containers,
            "volumes": [{"name": volume, "projected": {"sources": sources}}],
        },
    }
    began = 1_750_000_000 + own.randrange(10_000_000)
    conditions = ("PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready")
    status = {
        "phase": "Running",
        "hostIP": address(own),
        "podIP": address(own),
        "startTime": _timestamp(began),
        "conditions": [
            {"type": kind, "status": "True", "lastTransitionTime": _timestamp(began + own.randrange(30))}
            for kind in conditions
        ],
        "containerStatuses": [
            {
                "name": container["name"],
                "image": container["image"],
                "imageID": f"images.example.com/{container['name']}@sha256:{shared.randbytes(32).hex()}",
                "containerID": container_id(own),
                "ready": True,
                "started": True,
                "restartCount": own.choice((0, 0, 0, 1, 4)),
                "state": {"running": {"startedAt": _timestamp(began + own.randrange(30))}},
            }
            for container in containers
        ],
    }
    return body, status


def _metadata(rng: random.Random, number: int) -> Json:
    app = rng.choice(_NOUNS)
    namespace = NAMESPACES[number % len(NAMESPACES)]
    return {"name": f"{app}-{suffix(rng, 8)}", "namespace": namespace, "labels": {"app": app}}


def secret(number: int) -> Json:
    rng = random.Random(f"secret {number}")
    values = {key: rng.randbytes(rng.randint(200, 2000)) for key in ("certificate", "key")}
    encoded = {key: base64.b64encode(value).decode() for key, value in values.items()}
    return {"metadata": _metadata(rng, number), "data": encoded}


def widget(number: int) -> Json:
    rng = random.Random(f"widget {number}")
    routes = [
        {"host": f"{suffix(rng, 8)}.example.com", "backend": address(rng), "weight": rng.randint(1, 100)}
        for _ in range(rng.randint(2, 20))
    ]
    spec = {"replicas": rng.randint(1, 9), "routes": routes, "template": _container(rng, "main")}
    return {"apiVersion": f"{GROUP}/v1", "kind": "Widget", "metadata": _metadata(rng, number), "spec": spec}


def crd(kind: str, group: str = GROUP, labels: dict[str, str] | None = None) -> Json:
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "metadata": {"name": f"{plural}.{group}", "labels": labels or {}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
