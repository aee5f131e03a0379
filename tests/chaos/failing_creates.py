"""A spell in which every create of a child gets a 500, though some are stored all the same."""

import json
import statistics
import time
from collections import Counter

from tests.chaos.subject import CHILD_KIND, NAMESPACE, child_of, serial
from tests.chaos.sweeper import is_for_the_sweeper
from tests.support.waiting import eventually

_PARENTS = [f"parent-{number}" for number in range(30)]
_SPELL = 4  # seconds
_STORED_SHARE = 0.15
_LATE = 1  # second. Events usually take milliseconds, even on a busy machine.


def fail_creates(cluster, proxy, subject, random, patience):
    client, tries = cluster.client, []

    def is_create(request):
        if request.method != "POST" or not request.path.endswith(CHILD_KIND):
            return False
        if not tries or random.random() < _STORED_SHARE:
            client.create(json.loads(request.body))
        tries.append(request)
        return True

    proxy.fail_next(500, times=1_000_000, match=is_create)
    began = time.monotonic()
    parents = [
        client.create(
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": NAMESPACE}}
        )
        for name in _PARENTS
    ]
    eventually(lambda: len(tries) >= len(parents), patience)
    delays = list(_delays_of_events(client, subject, patience))
    lists = sum(_begins_a_list(request) and request.time > began for request in list(proxy.requests))
    seconds = time.monotonic() - began
    proxy.forget_faults()

    subject.ask("finish_reconciles", patience)
    for parent in parents:
        client.delete(parent)
    subject.ask("finish_reconciles", patience)
    made = client.list(CHILD_KIND, NAMESPACE, label_selector="parent")
    for child in made:
        client.delete(child)

    assert Counter(child.labels["parent"] for child in made) == Counter(_PARENTS), "not one child each"
    assert statistics.median(delays) < _LATE, f"events were late while creates failed: {delays}"
    assert lists <= seconds + 3, f"failing creates caused {lists} lists in {seconds:.1f} s"


def _delays_of_events(client, subject, patience):
    """One object is changed over and over. Many deleted ones would be remembered, and look like a leak."""
    probe, until = client.create(child_of(None)), time.monotonic() + _SPELL
    while time.monotonic() < until:
        annotations = {"serial": str(serial(probe) + 1), "replaces": probe.resource_version}
        probe = client.patch(probe, {"metadata": {"annotations": annotations}})
        began, question = time.monotonic(), ("has_handled", CHILD_KIND, probe.key, probe.resource_version)
        eventually(lambda question=question: subject.ask(*question), patience)
        yield time.monotonic() - began
    client.delete(probe)


def _begins_a_list(request):
    """A read of one object is how the informer checks the server's version, and is no list."""
    is_list = request.method == "GET" and request.path.endswith(CHILD_KIND) and not request.is_watch
    is_list = is_list and not is_for_the_sweeper(request)
    return is_list and "continue" not in request.query and request.query.get("limit") != "1"
