"""When prune takes effect, and what it spares: on both clusters, from plain and from async reconciles."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import Controller, Forbidden, Requeue, TerminalError
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import Widgets, config_map
from tests.support.operators import secret
from tests.support.waiting import eventually

ACCOUNT = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "a"}}


def deletes(stage):
    return [name for method, name in stage.writes() if method == "DELETE"]


def with_children(stage, *names):
    """An owner whose children an earlier run of the operator has made."""
    owner = stage.owner()
    with stage.make(None, "secrets").running() as earlier:
        for name in names:
            earlier.call("ensure", secret(name), owner)
        earlier.wait_idle()
    return owner


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_child_that_the_reconcile_ensures_is_spared_though_keep_lacks_it(stage, order):
    async def script(self, obj):
        if order == "before":
            await self.do("ensure", secret("claim"), obj)
        await self.do("prune", obj, keep=[await self.do("ensure", secret("page"), obj)])
        if order == "after":
            await self.do("ensure", secret("claim"), obj)

    with_children(stage, "claim", "old")
    with stage.make(script, "secrets").running() as operator:
        operator.wait_idle(10)

    assert (stage.names(), deletes(stage)) == (["claim", "page"], ["old"])


@pytest.mark.parametrize("now", [False, True])
def test_it_returns_what_goes_and_deletes_when_the_reconcile_returns_or_with_now_at_once(stage, now):
    seen = []

    async def script(self, obj):
        await self.do("ensure", secret("claim"), obj)
        going = await self.do("prune", obj, keep=[], **({"now": True} if now else {}))
        seen.append(([each.name for each in going], stage.names()))

    with_children(stage, "claim", "old")
    stage.start(script, "secrets")

    assert seen[0] == (["old"], ["claim"] if now else ["claim", "old"])
    assert (stage.names(), deletes(stage)) == (["claim"], ["old"])


@pytest.mark.parametrize("error", [ValueError("no room"), TerminalError("no room")], ids=repr)
def test_a_reconcile_that_raises_prunes_nothing_and_its_log_line_names_now(stage, caplog, error):
    async def script(self, obj):
        await self.do("prune", obj, keep=[])
        raise error

    with_children(stage, "old")
    with stage.make(script, "secrets").running():
        assert "now=True" in eventually(lambda: problems(caplog))[0]

    assert stage.names() == ["old"]


@pytest.mark.parametrize("now", [False, True])
def test_a_refused_delete_fails_the_reconcile_after_the_other_deletes(stage, caplog, now):
    with_children(stage, "a", "b", "c")
    stage.proxy.fail_next(
        403, times=10**6, match=lambda each: each.method == "DELETE" and each.path.endswith("/a")
    )

    with stage.make(
        lambda self, obj: self.do("prune", obj, keep=[], **({"now": True} if now else {})), "secrets"
    ).running():
        failure = eventually(lambda: [each for each in caplog.records if each.exc_info])[0]
        assert (type(failure.exc_info[1]), stage.names()) == (Forbidden, ["a"])


@pytest.fixture
def secrets(factory):
    return factory.informer("secrets")


def names(client):
    return [each.name for each in client.list("secrets")]


def test_it_takes_effect_after_a_requeue_and_at_once_in_finalize(client, maps, secrets):
    def reconcile(self, key, obj):
        if obj is not None:
            self.prune(obj, keep=[self.ensure(secret(name), obj) for name in obj["data"]])
        return Requeue(after=3600)

    def finalize(self, obj):
        self.ensure(secret("farewell"), obj)
        self.prune(obj, keep=[])
        left.append(names(client))

    left, owner = [], client.create(config_map("owner", data={"a": "", "b": ""}))
    with Scripted(maps, reconcile, finalize=finalize, finalizer=FINALIZER, name="sites").owns(secrets) as it:
        it.wait_idle()
        client.patch(owner, {"data": {"b": None}})
        it.wait_idle()
        assert names(client) == ["a"]
        client.delete(owner)
        it.wait_idle()

    assert left[0] == ["farewell"]


@pytest.mark.parametrize("in_a_thread", ["ensure", "prune"])
def test_the_calls_of_a_thread_that_the_reconcile_started_count_for_it(
    fake_cluster, client, maps, secrets, in_a_thread
):
    def reconcile(self, key, obj):
        calls = {"prune": lambda: self.prune(obj, keep=[]), "ensure": lambda: self.ensure(secret("a"), obj)}
        with ThreadPoolExecutor() as pool:
            for name, call in calls.items():
                pool.submit(call).result() if name == in_a_thread else call()

    client.create(config_map("owner"))
    with Scripted(maps, reconcile, name="sites").owns(secrets) as controller:
        controller.wait_idle(10)

    assert names(client) == ["a"] and "delete" not in [each.verb for each in fake_cluster.requests]


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("lack", ["no informer", "another kind", "a selector", "a set of another kind"])
def test_it_raises_if_a_kind_that_the_controller_ensures_is_not_in_its_informers(stage, caplog, lack, order):
    async def script(self, obj):
        if order == "after":
            await self.do("prune", obj, keep=[])
        await self.do("ensure", ACCOUNT, obj)
        if order == "before":
            await self.do("prune", obj, keep=[])

    owned = {
        "no informer": [],
        "another kind": ["secrets"],
        "a selector": [stage.informer("serviceaccounts", label_selector="app=web")],
        "a set of another kind": [stage.factory.informer_set(["secrets"], namespace=stage.namespace)],
    }[lack]
    stage.owner()
    with stage.make(script, *owned).running():
        error = eventually(lambda: [each for each in caplog.records if each.exc_info])[0].exc_info[1]

    assert type(error) is ValueError and "owns(" in str(error)
    assert "serviceaccounts" in str(error) or (lack, order) == ("no informer", "after")


def test_a_prune_of_one_kind_does_not_mind_another_that_no_informer_holds(stage):
    async def script(self, obj):
        await self.do("ensure", ACCOUNT, obj)
        await self.do("prune", obj, keep=[], resource="secrets")

    with_children(stage, "old")
    stage.start(script, "secrets")

    assert stage.names() == []


@pytest.mark.parametrize("call", ["ensure", "prune", "set_status"])
def test_a_controller_with_no_name_is_refused_and_told_the_name_that_it_had(fake_cluster, client, maps, call):
    class Operator(Controller):
        def reconcile(self, key, obj): ...

    owner, operator = client.create(config_map("owner")), Operator(maps)
    fake_cluster.requests.clear()
    with pytest.raises(ValueError, match=f'{call} .*name="operator"'):
        {
            "ensure": lambda: operator.ensure(secret("a"), owner),
            "prune": lambda: operator.prune(owner, keep=[]),
            "set_status": lambda: operator.set_status(owner, {}),
        }[call]()

    assert {each.method for each in fake_cluster.requests} <= {"GET"}


def test_an_owner_whose_children_no_informer_could_hold_does_not_seem_childless(client, factory, maps):
    owner, controller = client.create(config_map("owner", "kube-public")), Scripted(maps)
    with pytest.raises(ValueError, match=r"add owns\("):
        controller.children(owner)

    controller.owns(factory.informer("secrets", namespace="default"))
    with pytest.raises(ValueError, match="'kube-public' is outside this informer of secrets"):
        controller.children(owner)

    assert controller.owns(factory.informer("secrets", namespace="kube-public")).children(owner) == []


@pytest.mark.parametrize("container", ["Namespace", "CRD"])
@pytest.mark.parametrize("how", ["kept", "ensured later"])
def test_a_namespace_or_a_crd_is_not_pruned_from_under_a_child_that_is_wanted(stage, container, how, caplog):
    name, widgets, labels = f"{stage.namespace}-t", Widgets(), {"of": stage.namespace}
    if container == "Namespace":
        outer, resource = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}, "namespaces"
        inner, inner_resource = {**secret("x"), "metadata": {"name": "x", "namespace": name}}, "secrets"
    else:
        outer, resource, inner, inner_resource = (
            widgets.crd,
            "crds",
            widgets.body("x", stage.namespace),
            widgets.name,
        )
        widgets.install(stage.client)
    spare = secret("spare")
    for each in (outer, inner, spare):
        each["metadata"]["labels"] = labels

    async def script(self, obj):
        if obj.get("data"):
            await self.do("prune", obj, keep=[inner] if how == "kept" else [])
            if how == "ensured later":
                await self.do("ensure", inner, obj)

    owned = [
        stage.factory.informer(each, label_selector=labels, metadata_only=True)
        for each in {resource, inner_resource, "secrets"}
    ]
    owner, operator = stage.owner(), stage.start(script, *owned, finalizer=FINALIZER)
    operator.wait_idle()
    for each in (outer, inner, spare):
        operator.call("ensure", each, owner, take_over=True)
    operator.wait_idle()

    stage.client.patch(owner, {"data": {"go": "yes"}})

    eventually(lambda: problems(caplog))
    assert "ValueError: prune deleted nothing, because deleting" in caplog.text
    assert deletes(stage) == []
