"""An operator for Websites. See README.md beside this file.

A Website's page goes into a ConfigMap beside it, which Kubernetes deletes with it. Its host name goes into
a directory in the operator's own namespace. No owner reference reaches there, so that takes a finalizer.
"""

import argparse
import logging
from typing import Any

from informer import (
    Controller,
    InformerFactory,
    LeaderElector,
    Leadership,
    Object,
    Shards,
    run,
    set_condition,
)

FINALIZER = "example.com/directory"
MANAGED = {"app.kubernetes.io/managed-by": "website-operator"}


class Websites(Controller):
    def __init__(self, factory: InformerFactory, leader: Leadership | Shards | None = None) -> None:
        sites = factory.informer("websites.example.com")
        super().__init__(sites, name="website-operator", workers=4, leader=leader, finalizer=FINALIZER)
        self.owns(factory.informer("configmaps", label_selector=MANAGED))

    def reconcile(self, key: str, site: Object | None) -> None:
        if site is None:
            return
        data = {"index.html": site.at("spec.html")}
        page = self.ensure(config_map(data, name=f"{site.name}-page", labels=MANAGED), site)
        self.set_entry(site, site.at("spec.host"))
        if site.at("status.observedGeneration") != site.generation:
            self.record(site, "Published", f"The page is in {page.name}")
        ours = [each for each in site.at("status.conditions", []) if each["type"] == "Ready"]
        conditions = set_condition(ours, "Ready", True, "Published")
        self.set_status(
            site, {"page": page.name, "observedGeneration": site.generation, "conditions": conditions}
        )

    def finalize(self, site: Object) -> None:
        self.set_entry(site, None)

    def set_entry(self, site: Object, host: str | None) -> None:
        """Put the site in the directory, or with None take it out. Doing either twice does no harm."""
        directory = config_map({}, name="website-directory")
        self.client.patch(directory, {"data": {f"{site.namespace}.{site.name}": host}})


def config_map(data: dict[str, str], **metadata: object) -> dict[str, Any]:
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def main() -> None:
    parser = argparse.ArgumentParser(description="Publishes Websites.")
    parser.add_argument("--port", type=int, default=8080, help="for probes and metrics")
    parser.add_argument("--host", default="127.0.0.1", help="where to serve them; '' is every interface")
    parser.add_argument("--lease", type=float, default=15, help="seconds until a dead leader is replaced")
    parser.add_argument(
        "--shards", type=int, help="share the work in so many shards, instead of electing a leader"
    )
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

    factory = InformerFactory()
    timings = {
        "lease_duration": options.lease,
        "renew_deadline": options.lease * 2 / 3,
        "retry_period": options.lease / 7.5,
    }
    leader = (
        LeaderElector("website-operator", **timings)
        if options.shards is None
        else Shards("website-operator", count=options.shards, **timings)
    )
    run(factory, Websites(factory, leader), port=options.port, host=options.host)


if __name__ == "__main__":
    main()
