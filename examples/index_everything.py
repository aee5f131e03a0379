"""Keeps one index over every kind in the cluster, and prints what each application consists of.

python examples/index_everything.py [LABEL]
"""

import logging
import sys

from informer import EVERYTHING, Delta, InformerFactory, Object, run


def main(label: str = "app.kubernetes.io/part-of") -> None:
    logging.basicConfig(level=logging.INFO)
    factory = InformerFactory()
    everything = factory.informer_set(EVERYTHING, metadata_only=True)

    def application(obj: Object) -> str | None:
        return obj.labels.get(label)

    def report(delta: Delta) -> None:
        changed = {application(obj) for obj in (delta.object, delta.old) if obj is not None}
        for name in changed - {None}:
            parts = sorted(f"{obj.kind} {obj.key}" for obj in everything.by_index("application", name))
            print(f"{name}: {', '.join(parts) or 'nothing left'}", flush=True)

    everything.add_index("application", application)
    everything.add_handler(report)
    run(factory)


if __name__ == "__main__":
    main(*sys.argv[1:])
