"""Three processes contest one Lease on the real server, each through a proxy of its own."""

import contextlib
import itertools
import json
import signal
import subprocess
import time
from collections import defaultdict
from datetime import datetime

import pytest

from tests.chaos.subject import start_module
from tests.support.objects import config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

SKEWS = {"behind": -3600, "ahead": 3600, "far-ahead": 86_400}
PATIENCE = 60


class Candidate:
    def __init__(self, stack, cluster, namespace, identity, folder):
        self.identity = identity
        self.proxy = stack.enter_context(FaultProxy(cluster))
        self._diary = folder / identity
        args = self.proxy.kubeconfig, namespace, identity, SKEWS[identity]
        with self._diary.open("w") as diary:
            self.process = start_module("tests.chaos.candidate", *args, stdin=subprocess.PIPE, stdout=diary)
        stack.enter_context(self.process)
        stack.callback(self.process.kill)

    def entries(self, kind):
        whole_lines = self._diary.read_text().split("\n")[:-1]
        return [entry[1:] for entry in map(json.loads, whole_lines) if entry[0] == kind]

    def calls_since(self, moment):
        return sum(not_before > moment for _, not_before, _ in self.entries("call"))

    def sees_as_leader(self):
        answers = len(self.entries("sees"))
        print(file=self.process.stdin, flush=True)
        return eventually(lambda: self.entries("sees")[answers:], PATIENCE)[0][0]

    @contextlib.contextmanager
    def partitioned(self):
        self.proxy.partition()
        yield
        self.proxy.heal()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def woken_into_a_partition(self):
        """Nothing but its own clock can tell it that its term is over."""
        with self.frozen():
            self.proxy.partition()
            yield
        self.sees_as_leader()
        self.proxy.heal()


def next_at_work(candidates):
    since = time.monotonic()
    return eventually(lambda: [each for each in candidates if each.calls_since(since) >= 10], PATIENCE)[0]


def wait_until_all_agree(candidates):
    eventually(
        lambda: len(seen := {each.sees_as_leader() for each in candidates}) == 1 and all(seen), PATIENCE
    )


def spans(candidates):
    """For each term, a time by which its first call had started, and one before which its last had not."""
    calls = defaultdict(list)
    for candidate in candidates:
        for term, *bounds in candidate.entries("call"):
            calls[candidate.identity, term].append(bounds)
    return {term: (bounds[0][1], bounds[-1][0]) for term, bounds in calls.items()}


@pytest.fixture
def candidates(real_cluster, namespace, tmp_path):
    real_cluster.client.create(config_map("work", namespace))
    with contextlib.ExitStack() as stack:
        yield [Candidate(stack, real_cluster, namespace, identity, tmp_path) for identity in SKEWS]


def test_leader_only_calls_of_two_processes_never_start_in_overlapping_terms(
    real_cluster, namespace, candidates
):
    troubles = [Candidate.partitioned, Candidate.frozen, Candidate.woken_into_a_partition]
    for trouble in troubles:
        wait_until_all_agree(candidates)
        leader = next_at_work(candidates)
        with trouble(leader):
            next_at_work([each for each in candidates if each is not leader])
    wait_until_all_agree(candidates)

    remaining = list(candidates)
    while remaining:  # so that each clock gets to lead
        leader = next_at_work(remaining)
        record = real_cluster.client.get("leases", "contest", namespace)["spec"]
        skew = datetime.fromisoformat(record["renewTime"]).timestamp() - time.time()
        assert skew == pytest.approx(SKEWS[record["holderIdentity"]], abs=600)
        leader.process.stdin.close()
        assert leader.process.wait(PATIENCE) == 0
        remaining.remove(leader)

    terms = spans(candidates)
    assert len(terms) >= len(troubles) + len(candidates)
    for (one, (first, last)), (other, (other_first, other_last)) in itertools.combinations(terms.items(), 2):
        assert last < other_first or other_last < first, f"{one} and {other} overlap"
