"""One replica of an operator, which notes the Term of each call. It runs on the released library too."""

import json
import os
import sys
import time

import informer


class Copier(informer.Controller):
    def __init__(self, maps, leader, term_of):
        super().__init__(maps, leader=leader, workers=2, resync=0.3)
        self.term_of, self.numbers = term_of, {}

    def reconcile(self, key, obj):
        # The Term was active at some moment between the two readings of a clock that all processes share.
        before, term, after = time.monotonic(), self.term_of(key), time.monotonic()
        number = term and self.numbers.setdefault(term, id(term))
        os.write(1, f"{json.dumps([key, number, before, after])}\n".encode())
        if obj is not None and obj.at("data.done") != obj.at("data.wanted"):
            try:
                self.client.patch(obj, {"data": {"done": obj.at("data.wanted")}})
            except informer.NotFound:
                return


def main(kubeconfig, namespace, identity, count, timings):
    client = informer.Client.from_kubeconfig(kubeconfig)
    options = {"namespace": namespace, "identity": identity, "client": client, **json.loads(timings)}
    if count == "released":
        assert not hasattr(informer, "Shards")
        leader = informer.LeaderElector("copier", **options)
    else:
        leader = informer.Shards("copier", count=int(count), **options)
    factory = informer.InformerFactory(client, sync_timeout=None)
    maps = None
    while maps is None:
        try:
            maps = factory.informer("configmaps", namespace=namespace, label_selector="copy")
        except informer.InformerError:  # it began while the server was down, and a kubelet would restart it
            time.sleep(0.5)
    informer.run(factory, Copier(maps, leader, getattr(leader, "term_of", lambda key: leader.current())))


if __name__ == "__main__":
    main(*sys.argv[1:])
