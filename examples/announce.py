"""Announces Pods as they come, change phase and go. Start it twice: only the leader speaks.

python examples/announce.py [NAMESPACE]
"""

import logging
import sys

from informer import EventHandler, InformerFactory, LeaderElector, Object, run


class Announce(EventHandler):
    def on_add(self, obj: Object) -> None:
        print("added", obj.key, flush=True)

    def on_update(self, old: Object, new: Object) -> None:
        if old.at("status.phase") != new.at("status.phase"):
            print(new.key, "is now", new.at("status.phase"), flush=True)

    def on_delete(self, obj: Object) -> None:
        print("deleted", obj.key, flush=True)

    def on_synced(self) -> None:
        print("up to date", flush=True)


def main(namespace: str | None = None) -> None:
    logging.basicConfig(level=logging.INFO)
    factory, elector = InformerFactory(), LeaderElector("announcer", namespace=namespace)
    pods = factory.informer("pods", namespace=namespace)
    pods.add_handler(Announce(), leader=elector)  # on winning, every cached Pod arrives as an add
    run(factory, elector)


if __name__ == "__main__":
    main(*sys.argv[1:2])
