"""Writes, faults, handlers, elections, catch-ups and relabelling, in random order and against a plain dict.

For a long run with fresh randomness: INFORMER_MODEL_EXAMPLES=2000 pytest tests/contract/test_model.py
"""

import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from informer import InformerFactory, predicates
from informer._cache.catch_up import CatchUpRequest, Purpose
from informer._runtime.retry import Backoff
from tests.contract.witness import CatchUp, Model, Witness, is_red
from tests.support.kinds import own_label
from tests.support.objects import ManualLeadership, config_map, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

LONG = int(os.environ.get("INFORMER_MODEL_EXAMPLES", 0))

INDEXES = {
    "colour": ("metadata.labels.colour", lambda obj: {obj.labels["colour"]}),
    "letters": (lambda obj: list(obj.labels["colour"]), lambda obj: set(obj.labels["colour"])),
    "red uid": (
        lambda obj: obj.uid if is_red(obj) else None,
        lambda obj: {obj.uid} if is_red(obj) else set(),
    ),
}

writes = st.lists(
    st.tuples(
        st.sampled_from(["put", "put", "put", "delete", "reuse"]),
        st.integers(0, 1),
        st.sampled_from("ab"),
        st.sampled_from(["red", "green", "blue"]),
    ),
    min_size=1,
    max_size=5,
)
handler_options = st.fixed_dictionaries(
    {
        "leader": st.booleans(),
        "where": st.sampled_from([None, is_red]),
        "predicate": st.sampled_from([None, None, predicates.labels_changed]),
        "resync": st.sampled_from([None, None, 0.01]),
        "replay": st.sampled_from([True, True, False]),
        "catch_up": st.sampled_from([True, True, False]),
        "max_backlog": st.sampled_from([None, 0, 2]),
    }
)
any_of_them = st.integers(0, 11)


class Contract(RuleBasedStateMachine):
    cluster_name = None

    def __init__(self, cluster, proxy):
        super().__init__()
        self.cluster, self.proxy, self.client = cluster, proxy, cluster.client
        self.members_join = False
        self.namespaces = [new_namespace(cluster.client) for _ in range(2)]
        self.factory = InformerFactory(proxy.client, page_size=2)
        self.informer = None
        self.model, self.leadership = Model(), ManualLeadership()
        self.witnesses, self.indexes = [], set()
        self.must_be_quiet = {}  # the most calls that a cancelled handler or a standby's may have had
        self.lagging = False
        self.label, self.joined, self.catch_ups = None, set(self.namespaces), []

    @initialize(
        writes=writes,
        selects=st.booleans(),
        by_label=st.booleans(),
        handlers=st.lists(handler_options, min_size=2, max_size=3),
    )
    def begin(self, writes, selects, by_label, handlers):
        self.write(writes)
        self.matches = lambda obj: not selects or obj.labels["colour"] != "blue"
        self.selected = lambda obj: obj.namespace in self.joined and self.matches(obj)
        self.informer = self.start_informer("colour!=blue" if selects else None, by_label)
        for options in handlers:
            self.subscribe(options)

    def start_informer(self, selector, by_label):
        where = {"namespace": self.namespaces}
        if by_label:
            self.members_join = True
            self.label, self.fence = own_label(), new_namespace(self.cluster.client)
            where = {"namespace_selector": self.label}
            for namespace in self.namespaces:
                self.set_label(namespace, True)
        return self.factory.informer("configmaps", label_selector=selector, **where)

    @rule(writes=writes)
    def write(self, writes):
        client = self.client
        for action, namespace, name, colour in writes:
            key = f"{self.namespaces[namespace]}/{name}"
            if action != "put" and key in self.model.objects:
                client.delete(self.model.objects[key])
                self.model.record(key, None)
            if action != "delete":
                labels, data = {"colour": colour}, {"n": str(self.model.clock)}
                body = config_map(name, self.namespaces[namespace], labels=labels, data=data)
                self.model.record(key, (client.update if key in self.model.objects else client.create)(body))

    @rule(writes=writes, expire=st.booleans())
    def write_unseen(self, writes, expire):
        self.proxy.silence_watches()
        self.lagging = True
        self.write(writes)
        if expire:
            self.cluster.expire_history()

    @rule(status=st.sampled_from([None, 410, 429, 500]))
    def cut(self, status):
        if status:
            self.proxy.fail_next(status, match=lambda request: request.path.endswith("/configmaps"))
        self.cut_connections()

    def cut_connections(self):
        self.proxy.cut()

    @rule()
    def relist(self):
        self.informer.relist()

    def set_label(self, namespace, on):
        labels = self.label if on else dict.fromkeys(self.label)
        self.cluster.client.patch(
            self.cluster.client.get("namespaces", namespace), {"metadata": {"labels": labels}}
        )

    @precondition(lambda self: self.label)
    @rule(which=st.integers(0, 1), writes=writes)
    def join_or_leave(self, which, writes):
        namespace = self.namespaces[which]
        self.joined ^= {namespace}
        self.set_label(namespace, namespace in self.joined)
        self.model.clock += 1
        self.model.relabelled_at[namespace] = self.model.clock
        self.write(writes)

    @rule(writes=writes, which=st.sampled_from([None, None, 0, 1]), unseen=st.booleans())
    def catch_up(self, writes, which, unseen):
        self.write_unseen(writes, expire=False) if unseen else self.write(writes)
        request = CatchUpRequest(Purpose.WAIT)
        if which is not None:
            request = CatchUpRequest(
                Purpose.FAILED_WRITE, self.informer.resource, self.namespaces[which], self.cluster_name
            )
        self.catch_ups.append(CatchUp(self.informer._cache, request, self.model, self.selected))

    @rule(name=st.sampled_from(sorted(INDEXES)))
    def add_index(self, name):
        self.informer.add_index(name, INDEXES[name][0])
        self.indexes.add(name)

    @precondition(lambda self: len(self.witnesses) < 6)
    @rule(options=handler_options)
    def subscribe(self, options):
        options = {**options, "leader": self.leadership if options["leader"] else None}
        options["replay"] |= bool(options["leader"])
        # With no replay, only a cache at rest tells where the handler starts from.
        known = () if options["replay"] else filter(options["where"], self.settle_cache())
        witness = Witness(options, known, namespaces_join=self.members_join)
        witness.wins = []
        if options["leader"] and self.leadership.term:
            witness.wins = [self.won_at]
        elif options["leader"]:
            self.must_be_quiet[witness] = 0
        witness.subscription = self.informer.add_handler(witness, replay_deletes_within=3600, **options)
        if not options["leader"]:
            same = {name: options[name] for name in ("where", "replay")}
            witness.unmerged = self.informer.deltas(max_backlog=None, **same)
        self.witnesses.append(witness)

    @precondition(lambda self: self.witnesses)
    @rule(which=any_of_them, writes=writes)
    def stall_or_free(self, which, writes):
        free = self.witnesses[which % len(self.witnesses)].free
        free.clear() if free.is_set() else free.set()
        self.write(writes)

    @precondition(lambda self: len(self.witnesses) > 1)
    @rule(which=any_of_them)
    def cancel(self, which):
        witness = self.witnesses.pop(which % len(self.witnesses))
        witness.free.set()
        witness.subscription.cancel()
        self.must_be_quiet[witness] = min(witness.calls, self.must_be_quiet.get(witness, witness.calls))
        witness.judge_history(self.model, witness.wins)

    @rule(linger=st.booleans())
    def change_leader(self, linger):
        gated = [witness for witness in self.witnesses if witness.options["leader"]]
        if self.leadership.term:
            self.leadership.lose()
            self.must_be_quiet |= {witness: witness.calls + 1 for witness in gated}  # one may have entered
            return
        self.won_at = self.model.clock
        for witness in gated:
            assert witness.calls <= self.must_be_quiet.pop(witness), "a standby's handler was called"
            assert witness.subscription.backlog == 0
            witness.wins.append(self.won_at)
        self.leadership.win()
        if linger:
            self.check()

    @rule(late_in_term=writes, between_terms=writes, stall=st.booleans())
    def lose_and_win(self, late_in_term, between_terms, stall):
        """The other rules seldom come in this order by chance."""
        if not self.leadership.term:
            self.change_leader(linger=True)
        stalled = [each for each in self.witnesses if stall and each.free.is_set()]
        for witness in stalled:
            witness.free.clear()
        self.write(late_in_term)
        self.settle_cache()
        self.change_leader(linger=False)
        for witness in stalled:
            witness.free.set()
        self.write(between_terms)
        self.change_leader(linger=True)

    def settle_cache(self):
        right = sorted(filter(self.selected, self.model.objects.values()))
        if self.lagging:
            self.cut_connections()
            self.lagging = False
        for on in (True, False) if self.label else ():
            self.set_label(self.fence, on)
            eventually(lambda on=on: (self.fence in self.informer.namespaces) == on)
        # Equal contents are not enough: an add and its delete may both be still to come.
        for namespace in sorted(self.joined):
            fence = self.client.create(config_map("fence", namespace, labels={"colour": "green"}))
            self.model.record(fence.key, fence)
            self.informer.wait_for_write(fence, timeout=20)
            self.cluster.client.delete(fence)
            self.model.record(fence.key, None)
            self.informer.wait_for_delete(fence, timeout=20)
        assert [(obj.key, obj.resource_version) for obj in sorted(self.informer)] == [
            (obj.key, obj.resource_version) for obj in right
        ]
        return sorted(self.informer)

    @rule()
    def check(self):
        right = self.settle_cache()
        for name in self.indexes:
            values_of = INDEXES[name][1]
            values = {value for obj in right for value in values_of(obj)}
            assert sorted(self.informer.index_values(name)) == sorted(values)
            for value in values | {"red", "e"}:
                assert sorted(self.informer.by_index(name, value)) == [
                    o for o in right if value in values_of(o)
                ]
        for witness in self.witnesses:
            if witness.free.is_set() and witness not in self.must_be_quiet:
                self.wait_for(witness, right)

    def wait_for(self, witness, right):
        witness.subscription.wait_for_sync(timeout=20)
        eventually(lambda: witness.faults or witness.agrees_with(right))
        assert witness.faults == []
        if witness.unmerged is not None:
            eventually(lambda: not witness.lost_to_merging())
        if not witness.options["where"]:
            eventually(lambda: not witness.missed_deletes(self.model))

    def teardown(self):
        try:
            for witness in self.witnesses:
                witness.free.set()
            if self.informer is not None:
                self.check() if self.leadership.term else self.change_leader(linger=True)
                eventually(lambda: all(each.held is not None for each in self.catch_ups))
        finally:
            self.factory.stop()
            self.proxy.forget_faults()
            self.proxy.requests.clear()
            self.cluster.requests.clear()
        for witness in self.witnesses:
            witness.judge_history(self.model, witness.wins)
        for catch_up in self.catch_ups:
            catch_up.judge(self.model)
        assert all(witness.calls <= most for witness, most in self.must_be_quiet.items())


def play(contract, fake_cluster, monkeypatch, examples):
    monkeypatch.setattr(Backoff, "next", lambda self: 0.002)
    monkeypatch.setattr("informer._cache.catch_up._MIN_READ_INTERVAL", 0.05)
    with FaultProxy(fake_cluster) as proxy:
        run_state_machine_as_test(
            lambda: contract(fake_cluster, proxy),
            settings=settings(
                max_examples=LONG or examples,
                stateful_step_count=25,
                derandomize=not LONG,
                database=None,
                deadline=None,
                phases=[Phase.generate],  # threads make a failure too unsteady to shrink
                suppress_health_check=list(HealthCheck),
            ),
        )


@pytest.mark.timeout(0 if LONG else 600)
@pytest.mark.usefixtures("_either_switch_interval")
def test_the_contract_holds_however_things_interleave(fake_cluster, monkeypatch):
    play(Contract, fake_cluster, monkeypatch, examples=15)
