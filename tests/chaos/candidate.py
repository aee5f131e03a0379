"""A process that stands for election with a wrong wall clock, and writes down its leader-only calls."""

import json
import sys
import time
from datetime import datetime

from informer import Client, EventHandler, InformerFactory, LeaderElector
from informer._leaderelection import lease


def skew_wall_clock(seconds):
    true_time = time.time

    class Skewed(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(time.time(), tz)

    time.time = lambda: true_time() + seconds
    lease.datetime = Skewed


class Diary(EventHandler):
    """A call starts between `where` and the handler's first line, and a SIGSTOP can part the two.

    So both are timed, on the monotonic clock, which all processes share.
    """

    term = 0

    def where(self, obj):
        self.not_before = time.monotonic()
        return True

    def on_replay(self):
        self.term += 1

    def on_delta(self, delta):
        note("call", self.term, self.not_before, time.monotonic())


def note(*entry):
    sys.stdout.write(json.dumps(entry) + "\n")
    sys.stdout.flush()


def main(kubeconfig, namespace, identity, skew):
    skew_wall_clock(float(skew))
    client, diary = Client.from_kubeconfig(kubeconfig), Diary()
    timings = {"lease_duration": 2, "renew_deadline": 1.5, "retry_period": 0.25}
    with (
        InformerFactory(client) as factory,
        LeaderElector("contest", namespace=namespace, identity=identity, client=client, **timings) as elector,
    ):
        config_maps = factory.informer("configmaps", namespace=namespace)
        config_maps.add_handler(diary, leader=elector, where=diary.where, resync=0.02)
        for _ in sys.stdin:
            note("sees", elector.leader)


if __name__ == "__main__":
    main(*sys.argv[1:])
