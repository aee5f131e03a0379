"""Runs a controller for each CRD that carries a label, from its install to its uninstall.

python examples/controller_per_crd.py [CRD_SELECTOR]
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from informer import Controller, Informer, InformerFactory, Object, run

AUDITED = "example.com/audited-generation"


class Audit(Controller):
    """Works for any kind: it notes on each object the last generation that it has seen."""

    def reconcile(self, key: str, obj: Object | None) -> None:
        if obj is None:
            say(f"{self.informer.resource}: forgot {key}")
        elif obj.annotations.get(AUDITED) != str(obj.generation):
            self.client.patch(obj, {"metadata": {"annotations": {AUDITED: str(obj.generation)}}})
            say(f"{self.informer.resource}: audited {key}")


@contextmanager
def audit(informer: Informer) -> Iterator[None]:
    """`for_each(Audit)` would do as well. A function can add steps of its own."""
    say(f"{informer.resource}: started")
    with Audit(informer):
        yield
    say(f"{informer.resource}: stopped")


def say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # in one piece, as each kind has its own threads


def main(crd_selector: str = "example.com/audit=true") -> None:
    logging.basicConfig(level=logging.INFO)
    factory = InformerFactory()
    kinds = factory.informer_set(crd_selector=crd_selector, metadata_only=True)
    kinds.for_each(audit)
    run(factory, kinds)


if __name__ == "__main__":
    main(*sys.argv[1:])
