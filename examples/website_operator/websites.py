"""An operator for Websites. See README.md beside this file."""

import argparse
import hashlib
import logging
from dataclasses import dataclass
from typing import Any

from informer import (
    Controller,
    InformerFactory,
    LeaderElector,
    Leadership,
    NotOwned,
    Object,
    Requeue,
    Shards,
    run,
)

NAME = "website-operator"
FINALIZER = "example.com/directory"
MANAGED = {"app.kubernetes.io/managed-by": NAME}


@dataclass
class Spec:
    host: str
    html: str
    replicas: int = 1
    image: str = "nginxinc/nginx-unprivileged:1.27"


@dataclass
class Website:
    spec: Spec


class Websites(Controller):
    def __init__(self, factory: InformerFactory, leader: Leadership | Shards | None = None) -> None:
        sites = factory.informer("websites.example.com")
        super().__init__(sites, name=NAME, workers=4, leader=leader, finalizer=FINALIZER, condition="Ready")
        for kind in ("configmaps", "deployments", "services"):
            self.owns(factory.informer(kind, label_selector=MANAGED))

    def reconcile(self, key: str, site: Object | None) -> Requeue | None:
        if site is None:
            return None
        spec = site.to_model(Website).spec
        # The directory has one ConfigMap for each host name, so only one Website can hold that name.
        entry = child("v1", "ConfigMap", spec.host, data={"website": key})
        entry["metadata"]["namespace"] = self.client.namespace
        try:
            self.ensure(entry, site)
        except NotOwned:
            return Requeue(after=30, reason="HostTaken", message=f"{spec.host} is already in use")
        self.ensure(child("v1", "ConfigMap", f"{site.name}-page", data={"index.html": spec.html}), site)
        self.ensure(service(site.name), site)
        web = self.ensure(deployment(site.name, spec), site)
        # This spares what was ensured above, and so deletes only the entry of an old host name.
        self.prune(site, keep=[], resource="configmaps")
        self.set_status(site, {"availableReplicas": web.at("status.availableReplicas", 0)})
        counts = {
            web.at(f"status.{each}", 0) for each in ("replicas", "updatedReplicas", "availableReplicas")
        }
        if web.at("status.observedGeneration") != web.generation or counts != {spec.replicas}:
            return Requeue(after=60, reason="RollingOut", message="Not every Pod serves the page yet")
        return None


def child(api_version: str, kind: str, name: str, **fields: object) -> dict[str, Any]:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": MANAGED}, **fields}


def service(name: str) -> dict[str, Any]:
    ports = [{"name": "http", "port": 80, "targetPort": "http"}]
    return child("v1", "Service", name, spec={"selector": {"example.com/website": name}, "ports": ports})


def deployment(name: str, spec: Spec) -> dict[str, Any]:
    labels = {"example.com/website": name}
    # A new page changes this annotation of the Pods, which makes the Deployment replace them.
    annotations = {"example.com/page": hashlib.sha256(spec.html.encode()).hexdigest()}
    container = {
        "name": "web",
        "image": spec.image,
        "ports": [{"name": "http", "containerPort": 8080}],
        "readinessProbe": {"httpGet": {"port": "http"}},
        "volumeMounts": [{"name": "page", "mountPath": "/usr/share/nginx/html"}],
    }
    pod = {"containers": [container], "volumes": [{"name": "page", "configMap": {"name": f"{name}-page"}}]}
    template = {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod}
    fields = {"replicas": spec.replicas, "selector": {"matchLabels": labels}, "template": template}
    return child("apps/v1", "Deployment", name, spec=fields)


def main() -> None:
    parser = argparse.ArgumentParser(description="Publishes Websites.")
    parser.add_argument("--port", type=int, default=8080, help="for probes and metrics")
    parser.add_argument("--host", default="127.0.0.1", help="where to serve them; '' is every interface")
    parser.add_argument("--lease", type=float, default=15, help="seconds until a dead leader is replaced")
    parser.add_argument("--shards", type=int, help="share the work in so many shards, with no leader")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

    factory, lease, shards = InformerFactory(), options.lease, options.shards
    timings = {"lease_duration": lease, "renew_deadline": lease * 2 / 3, "retry_period": lease / 7.5}
    leader = Shards(NAME, count=shards, **timings) if shards else LeaderElector(NAME, **timings)
    run(factory, Websites(factory, leader), port=options.port, host=options.host)


if __name__ == "__main__":
    main()
