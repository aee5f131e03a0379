"""The rules of `rbac_rules` are enough, and are all needed, on a real server that enforces owner references.

The rules always come from a calm run, with no race and no failure. A rough run then has only those rules.
"""

import asyncio
import contextlib
import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests
import yaml
from kubernetes.client import CoreV1Api

from informer import (
    ApiError,
    Client,
    Conflict,
    Controller,
    Forbidden,
    InformerFactory,
    LeaderElector,
    NotFound,
    Shards,
    adopt,
    finalizers,
    monitoring,
)
from informer._client import rights, verbs
from informer.testing import ControlPlane
from informer.testing._plugin import start_or_skip
from tests.examples.programs import EXAMPLES, Program
from tests.support.objects import Widgets, config_map, new_namespace
from tests.support.probes import listening_ports
from tests.support.rights import proxy_with_only, rights_in, rights_used, without
from tests.support.waiting import eventually

FINALIZER = "example.com/test"
WITH_STATUS, WITHOUT_STATUS, SCALABLE, INSTALLED_LATE = (Widgets() for _ in range(4))
WITHOUT_STATUS.crd["spec"]["versions"][0]["subresources"] = {}
SCALABLE.crd["spec"]["versions"][0]["subresources"] = {
    "scale": {"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"}
}


@pytest.fixture(scope="module")
def strict_cluster():
    flags = ["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"]
    with start_or_skip(ControlPlane(controller_manager=False, apiserver_args=flags)) as cluster:
        for crd in (
            WITH_STATUS.crd,
            WITHOUT_STATUS.crd,
            SCALABLE.crd,
            EXAMPLES / "website_operator/crd.yaml",
        ):
            cluster.install_crd(crd)
        yield cluster


def secret(name="child", namespace=None, **fields):
    metadata = {"name": name, **({"namespace": namespace} if namespace else {})}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, **fields}


class Idle(Controller):
    def reconcile(self, key, obj):
        pass


class Stage(contextlib.ExitStack):
    """One run of a scenario, in a new namespace. The run is rough if it has a `proxy`."""

    def __init__(self, cluster, proxy=None):
        super().__init__()
        self.cluster, self.admin, self.proxy = cluster, cluster.client, proxy
        self.namespace = new_namespace(self.admin)
        self.client = self.enter_context(Client((proxy or cluster).api_client))
        self.factory = self.enter_context(InformerFactory(self.client))
        self.parts = [self.factory]
        self.owner = self.admin.create(config_map("owner", self.namespace))

    def before(self, method, act):
        """In a rough run, call `act` just before the next such request that is not about an Event."""
        if self.proxy:
            self.proxy.before_next(lambda each: each.method == method and "/events" not in each.path, act)

    def edit(self, obj, **metadata):
        return self.admin.patch(obj, {"metadata": metadata or {"labels": {"edited": "yes"}}})

    def informer(self, kind, **options):
        informer = self.factory.informer(kind, namespace=self.namespace, **options)
        informer.wait_for_sync()
        return informer

    def controller(self, kind="configmaps", owns=None, **options):
        """Start a controller, and make it use the rights for Events that every controller is given."""
        controller = Idle(self.informer(kind), name="test", **options)
        if owns:
            controller.owns(self.factory.informer(owns))
        self.enter_context(controller)
        for _ in range(2):
            controller.wait_idle()
            controller.record(self.owner, "Seen", "twice")
        controller.wait_idle()
        return controller

    def lead(self, leader):
        self.parts.append(self.enter_context(leader))


SCENARIOS = []


def scenario(*features, unseen=()):
    """Register a scenario that proves these rows of the table of rights.

    `unseen` are the rights that the server demands although no request has that verb and resource.
    """

    def add(function):
        SCENARIOS.append(pytest.param(function, features, set(unseen), id=function.__name__))

    return add


@scenario(rights.INFORMER)
def an_informer_that_loses_its_watch(s):
    maps = s.informer("configmaps")
    if s.proxy:
        s.proxy.cut_watches()
        maps.relist()
    maps.wait_until(s.admin.create(config_map("later", s.namespace)), bool)


@scenario(rights.FETCH)
def fetch(s):
    assert s.informer("configmaps", metadata_only=True).fetch("owner")["data"]


@scenario(rights.NAMESPACE_SELECTOR)
def namespaces_by_label(s):
    selector = {"kubernetes.io/metadata.name": s.namespace}
    s.factory.informer("configmaps", namespace_selector=selector).wait_until(s.owner, bool)


@scenario(rights.FOLLOWING_KINDS)
def an_optional_kind_that_is_installed_later(s):
    widgets = s.informer(INSTALLED_LATE.name, optional=True)
    if s.proxy:
        # The CRDs are watched only while the kind is missing.
        eventually(lambda: any(each.is_watch for each in s.proxy.requests))
        s.cluster.install_crd(INSTALLED_LATE.crd)
        s.admin.create(INSTALLED_LATE.body("w", s.namespace))
        eventually(lambda: widgets.get("w"))


@scenario(rights.FOLLOWING_KINDS)
def a_set(s):
    kinds = s.factory.informer_set(["cm", WITH_STATUS.name], namespace=s.namespace)
    kinds.wait_for_sync()
    assert len(kinds.resources) == 2


@scenario(rights.ELECTOR)
def an_elector(s):
    s.lead(elector := LeaderElector("lease", namespace=s.namespace, client=s.client, retry_period=0.1))
    eventually(elector.current)


@scenario(rights.SHARDS)
def shards(s):
    s.lead(Shards("lease", count=2, namespace=s.namespace, client=s.client, retry_period=0.1))
    eventually(lambda: len(s.admin.list("leases", s.namespace)) == 4)


@scenario(rights.EVENTS)
def events(s):
    s.controller()
    assert [each["count"] for each in s.admin.list("events", s.namespace)] == [2]


@scenario(rights.FINALIZER)
def a_finalizer_that_meets_another(s):
    s.before("PATCH", lambda: s.edit(s.owner, finalizers=["example.com/other"]))
    assert FINALIZER in finalizers.add(s.client, s.owner, FINALIZER).finalizers
    assert FINALIZER not in finalizers.remove(s.client, s.owner, FINALIZER).finalizers


def _status_in_a_race(s, widgets):
    widget = s.admin.create(widgets.body("w", s.namespace))
    controller = s.controller(widgets.name)
    s.before("PATCH", lambda: s.edit(widget))
    assert controller.set_status(widget, {"size": 1})["status"] == {"size": 1}
    if s.proxy:  # An apply could create the object again, for which the server would demand "create".
        s.before("PATCH", lambda: s.admin.delete(widget))
        with pytest.raises(NotFound):
            controller.set_status(widget, {"size": 2})


def _condition_in_a_race(s, widgets):
    widget = s.admin.create(widgets.body("w", s.namespace))
    s.before("PATCH", lambda: s.edit(widget))
    s.controller(widgets.name, condition="Ready")
    assert s.admin.get(widgets.name, "w", s.namespace).condition("Ready")["status"] == "True"


@scenario(rights.STATUS)
def set_status(s):
    _status_in_a_race(s, WITH_STATUS)


@scenario(rights.STATUS_IN_THE_OBJECT)
def set_status_with_no_subresource(s):
    _status_in_a_race(s, WITHOUT_STATUS)


@scenario(rights.STATUS)
def a_condition(s):
    _condition_in_a_race(s, WITH_STATUS)


@scenario(rights.STATUS_IN_THE_OBJECT)
def a_condition_with_no_subresource(s):
    _condition_in_a_race(s, WITHOUT_STATUS)


@scenario(rights.ENSURE, rights.BLOCK_OWNER, unseen=["create secrets", "update configmaps/finalizers"])
def ensure_in_a_race(s):
    controller = s.controller(owns="secrets")
    child = controller.ensure(secret(stringData={"a": "1"}), s.owner)
    s.before("PATCH", lambda: s.edit(child))
    assert list(controller.ensure(secret(stringData={"b": "2"}), s.owner)["data"]) == ["b"]


@scenario(rights.ENSURE_SCALABLE, unseen=[f"create {SCALABLE.name}", "update configmaps/finalizers"])
def ensure_that_leaves_the_size_to_an_autoscaler(s):
    controller = s.controller(owns=SCALABLE.name)
    controller.ensure(SCALABLE.body("w", s.namespace, spec={"size": 3}), s.owner)
    if s.proxy:
        assert (
            controller.ensure(SCALABLE.body("w", s.namespace, spec={"a": "b"}), s.owner).at("spec.size") == 3
        )


@scenario(rights.REPLACE_CHILD, unseen=["update configmaps/finalizers"])
def ensure_that_recreates(s):
    controller = s.controller(owns="secrets")
    old = controller.ensure(secret(type="a/b"), s.owner, if_exists="recreate")
    if s.proxy:
        assert controller.ensure(secret(type="c/d"), s.owner, if_exists="recreate").uid != old.uid


@scenario(rights.REPLACE_CHILD, rights.FINALIZER, unseen=["create secrets"])
def ensure_in_another_namespace(s):
    controller, elsewhere = s.controller(owns="secrets", finalizer=FINALIZER), new_namespace(s.admin)
    child = controller.ensure(secret(namespace=elsewhere), s.owner)
    if s.proxy:
        s.before("DELETE", lambda: s.edit(child))
        s.admin.delete(s.owner)
        eventually(lambda: not s.admin.list("configmaps", s.namespace))
        assert s.admin.list("secrets", elsewhere) == []


@scenario(
    rights.CHECK_OWNER,
    rights.CHANGE_OWNERS,
    unseen=["create secrets", "delete secrets", "update configmaps/finalizers"],
)
def ensure_that_takes_over(s):
    controller = s.controller(owns="secrets")
    controller.ensure(secret("new"), s.owner, take_over=True)
    if s.proxy:
        stray = s.admin.create(secret(namespace=s.namespace))
        assert controller.ensure(secret(), s.owner, take_over=True).uid == stray.uid


@scenario(rights.PRUNE)
def prune_of_what_an_earlier_version_made(s):
    if s.proxy:
        with InformerFactory(s.admin) as factory:
            child = Idle(factory.informer("configmaps"), name="test").ensure(secret(), s.owner)
        s.before("DELETE", lambda: s.edit(child))
    s.controller(owns="secrets").prune(s.owner, keep=[])
    assert s.admin.list("secrets", s.namespace) == []


@scenario(rights.GET, rights.LIST, rights.CREATE, rights.DELETE)
def plain_calls(s):
    s.client.delete(s.client.create(secret(namespace=s.namespace)))
    assert s.client.list("configmaps", s.namespace) == [s.owner]
    assert s.client.get("namespaces", s.namespace).name == s.namespace


@scenario(rights.CREATE)
def create_of_a_subresource(s):
    metadata = {"name": "robot", "namespace": s.namespace}
    s.admin.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
    s.client.create(
        {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "metadata": metadata, "spec": {}}
    )


@scenario(rights.BLOCK_OWNER, unseen=["update configmaps/finalizers"])
def create_with_an_owner(s):
    s.client.create(adopt(secret(), s.owner))


@scenario(rights.UPDATE)
def update_that_keeps_the_owners(s):
    child = s.admin.create(adopt(secret(), s.owner))
    s.client.update({**child.to_dict(), "stringData": {"a": "1"}})


@scenario(rights.CHANGE_OWNERS, unseen=["delete secrets", "update configmaps/finalizers"])
def update_that_adopts(s):
    s.client.update(adopt(s.admin.create(secret(namespace=s.namespace)), s.owner))


@scenario(rights.UPDATE_CREATES, unseen=["create leases.coordination.k8s.io"])
def update_that_creates(s):
    metadata = {"name": "new", "namespace": s.namespace}
    s.client.update({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata})


@scenario(rights.UPDATE_MODEL)
def update_of_an_official_model(s):
    s.client.update(CoreV1Api(s.cluster.api_client).read_namespaced_config_map("owner", s.namespace))


@scenario(rights.APPLY, rights.APPLY_CREATES, unseen=["create configmaps"])
def apply_that_creates_only_in_a_race(s):
    s.before("PATCH", lambda: s.admin.delete(s.owner))
    s.client.apply(config_map("owner", s.namespace), field_manager="test")


@scenario(rights.APPLY)
def apply_with_a_uid_or_a_subresource(s):
    body = WITH_STATUS.body("w", s.namespace)
    widget = s.admin.create(body)
    s.before("PATCH", lambda: s.admin.delete(widget))
    with contextlib.suppress(NotFound):
        s.client.apply({**body, "status": {"a": 1}}, field_manager="test", subresource="status")
    s.before("PATCH", lambda: s.admin.delete(s.owner))
    with contextlib.suppress(Conflict):
        s.client.apply(config_map("owner", s.namespace, uid=s.owner.uid), field_manager="test")


@scenario(rights.PATCH)
def patch_by_name(s):
    s.client.patch(config_map("owner", s.namespace), {"data": {"n": "1"}})


@scenario(rights.PATCH_CHECKS_UID)
def patch_of_a_status_in_a_race(s):
    widget = s.admin.create(WITH_STATUS.body("w", s.namespace))
    s.before("PATCH", lambda: s.edit(widget))
    assert s.client.patch(widget, {"status": {"a": 1}}, subresource="status")["status"] == {"a": 1}


@scenario(rights.CHANGE_OWNERS, unseen=["delete secrets", "update configmaps/finalizers"])
def patch_that_adopts(s):
    s.admin.create(body := secret(namespace=s.namespace))
    owners = adopt(body, s.owner)["metadata"]["ownerReferences"]
    s.client.patch(body, [{"op": "add", "path": "/metadata/ownerReferences", "value": owners}])


def test_every_row_of_the_table_has_a_scenario():
    assert {feature for each in SCENARIOS for feature in each.values[1]} == set(rights.FEATURES)


@pytest.mark.parametrize(("play", "features", "unseen"), SCENARIOS)
def test_the_rules_of_a_calm_run_suffice_for_a_rough_run_and_each_is_needed(
    strict_cluster, play, features, unseen
):
    with Stage(strict_cluster) as calm:
        play(calm)
    rules = monitoring.rbac_rules(*calm.parts)
    granted = rights_in(rules)
    assert unseen <= granted
    for grant in (grant for feature in features for grant in feature.grants):
        for verb in grant.verbs.split():
            pattern = f"{verb} {grant.resource.replace(rights.KIND, '[^ ]+')}{' .+' * grant.is_named}"
            assert any(re.fullmatch(pattern, each) for each in granted), pattern

    with proxy_with_only(rules, strict_cluster) as proxy, Stage(strict_cluster, proxy) as rough:
        play(rough)
        eventually(lambda: rights_used(proxy.requests, granted) >= granted - unseen)
    assert 403 not in proxy.statuses
    assert rights_used(proxy.requests, granted) == granted - unseen
    assert monitoring.rbac_rules(*rough.parts) == rules

    for right in unseen:
        with (
            proxy_with_only(without(rules, right), strict_cluster) as proxy,
            Stage(strict_cluster, proxy) as lacking,
            pytest.raises(Forbidden),
        ):
            play(lacking)


def test_without_a_status_subresource_set_status_needs_patch_on_the_kind_itself(strict_cluster):
    plural, _, group = WITHOUT_STATUS.name.partition(".")

    def set_status_with_patch_on(resource):
        rules = [
            {"apiGroups": [group], "resources": [plural], "verbs": ["get", "list", "watch"]},
            {"apiGroups": [group], "resources": [resource], "verbs": ["patch"]},
        ]
        with proxy_with_only(rules, strict_cluster) as proxy, Stage(strict_cluster, proxy) as s:
            widget = s.admin.create(WITHOUT_STATUS.body("w", s.namespace))
            return Idle(s.informer(WITHOUT_STATUS.name), name="test").set_status(widget, {"size": 1})

    with pytest.raises(Forbidden, match=f'cannot patch resource "{plural}"'):
        set_status_with_patch_on(f"{plural}/status")
    assert set_status_with_patch_on(plural)["status"] == {"size": 1}


def test_the_kinds_that_an_update_can_create_are_those_of_the_server(strict_cluster):
    rest, created = strict_cluster.client._rest, set()
    for name, kind in rest.discovery.refresh().preferred().items():
        if "update" in kind.verbs:
            body = {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": {"name": "absent"}}
            try:
                strict_cluster.client.update(body, dry_run=True)
            except NotFound:
                continue
            except ApiError as error:  # The server has begun to create the object, and found it incomplete.
                assert error.status == 422
            created.add(name)

    assert created == verbs._CREATED_BY_UPDATE & rest.discovery.refresh().preferred().keys()


# The examples


def website(name, namespace):
    metadata, spec = {"name": name, "namespace": namespace}, {"host": f"{name}.test", "html": "hi"}
    return {"apiVersion": "example.com/v1", "kind": "Website", "metadata": metadata, "spec": spec}


def wait_until_websites_can_be_owners(cluster, namespace):
    """The admission plugin learns of a new kind up to 30 s late, and until then refuses it as an owner."""
    owner = {**website("any", namespace), "metadata": {"name": "any", "namespace": namespace, "uid": "1"}}
    with Client(cluster.api_client) as client:
        client.create(body := adopt(secret(), owner), dry_run=True)

    def is_accepted():
        with contextlib.suppress(Forbidden):
            return client.create(body, dry_run=True)

    with proxy_with_only(monitoring.rbac_rules(client), cluster) as proxy, proxy.client as client:
        eventually(is_accepted, timeout=90)


@pytest.fixture
def rules_of_the_operator(fake_cluster):
    example = runpy.run_path(str(EXAMPLES / "website_operator/websites.py"))
    fake_cluster.install_crd(EXAMPLES / "website_operator/crd.yaml")
    fake_cluster.client.create(website("calm", new_namespace(fake_cluster.client)))
    with InformerFactory() as factory, example["Websites"](factory) as operator:
        operator.wait_idle()
    return monitoring.rbac_rules(factory, LeaderElector(example["NAME"]))


@pytest.mark.timeout(400)
def test_the_operator_gets_through_a_conflict_a_takeover_and_a_deletion(
    strict_cluster, rules_of_the_operator, tmp_path
):
    admin, rules = strict_cluster.client, rules_of_the_operator
    namespace = new_namespace(admin)
    wait_until_websites_can_be_owners(strict_cluster, namespace)

    def replica(name):
        args = "website_operator/websites.py", "--port=0"
        return Program(*args, kubeconfig=proxy.kubeconfig, log=tmp_path / name)

    def directory():
        return [each.name for each in admin.list("configmaps", "default")]

    def edit_before_the_next_patch(kind, name, path_ends):
        proxy.before_next(
            lambda each: each.method == "PATCH" and each.path.endswith(path_ends),
            lambda: admin.patch(admin.get(kind, name, namespace), {"metadata": {"labels": {"a": "b"}}}),
        )

    with proxy_with_only(rules, strict_cluster) as proxy, replica("first") as first:
        edit_before_the_next_patch("websites", "site", "/site/status")
        site = admin.create(website("site", namespace))
        first.wait_for(lambda: admin.get("websites", "site", namespace).condition("Ready"))
        assert directory() == ["site.test"]

        with replica("second") as second:
            assert first.terminate() == 0
            edit_before_the_next_patch("configmaps", "site-page", "/site-page")
            admin.patch(site, {"spec": {"host": "new.test", "html": "new"}})
            second.wait_for(lambda: directory() == ["new.test"])
            page = admin.get("configmaps", "site-page", namespace)
            assert (page["data"], page.labels["a"]) == ({"index.html": "new"}, "b")

            admin.delete(site)
            second.wait_for(lambda: not admin.list("websites", namespace))
            assert directory() == []
            assert second.terminate() == 0

    used = rights_used(proxy.requests, rights_in(rules))
    assert {"get websites.example.com", "get configmaps", "delete configmaps"} <= used <= rights_in(rules)
    assert 409 in proxy.statuses
    assert 403 not in proxy.statuses


@pytest.fixture
def rules_of_the_launcher(fake_cluster):
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "job_launcher/launcher.py")))
    metadata = {"name": "shop", "labels": example.TENANTS}
    fake_cluster.client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    async def launch_one_job():
        async with example.lifespan(example.app) as state:
            request = SimpleNamespace(state=SimpleNamespace(**state))
            await example.launch("shop", example.Launch(words=["hi"]), state["jobs"], request, wait=0)
            return monitoring.rbac_rules(state["factory"])

    return asyncio.run(launch_one_job())


def test_the_launchers_manifest_grants_exactly_the_rights_that_it_needs(rules_of_the_launcher):
    manifests = yaml.safe_load_all((EXAMPLES / "job_launcher/rbac.yaml").read_text())

    assert [rule for each in manifests for rule in each.get("rules", ())] == rules_of_the_launcher


@pytest.mark.timeout(400)
def test_the_launcher_gets_through_a_conflict_a_takeover_and_a_deletion(
    strict_cluster, rules_of_the_launcher, tmp_path
):
    """The launcher has no leader, so a takeover is a second replica that serves the Jobs of the first."""
    admin, rules = strict_cluster.client, rules_of_the_launcher
    tenant = new_namespace(admin)
    admin.patch(admin.get("namespaces", tenant), {"metadata": {"labels": {"example.com/tenant": "true"}}})
    script = tmp_path / "serve.py"
    script.write_text("import uvicorn; uvicorn.main()")

    @contextlib.contextmanager
    def replica(name):
        args = "launcher:app", f"--app-dir={EXAMPLES / 'job_launcher'}", "--port=0"
        with Program(script, *args, kubeconfig=proxy.kubeconfig, log=tmp_path / name) as program:
            [port] = program.wait_for(lambda: listening_ports(program.process.pid))
            yield f"http://127.0.0.1:{port}/tenants/{tenant}/jobs"

    def launch(url, wait):
        return requests.post(url, params={"wait": wait}, json={"words": ["hello"]})

    def names(url):
        return {each["name"] for each in requests.get(url).json()["jobs"]}

    with proxy_with_only(rules, strict_cluster) as proxy:
        with replica("first") as url:
            # The server chooses a Job's name, so only the proxy can make a create meet a conflict.
            proxy.fail_next(409, match=lambda each: each.method == "POST")
            assert launch(url, 0).status_code == 502
            old = launch(url, 0).json()["name"]

        with ThreadPoolExecutor() as pool, replica("second") as url:
            eventually(lambda: names(url) == {old})
            waiting = pool.submit(launch, url, 60)
            [new] = eventually(lambda: names(url) - {old})
            admin.delete(admin.get("jobs", new, tenant))
            assert waiting.result().status_code == 410
            eventually(lambda: rights_used(proxy.requests, rights_in(rules)) == rights_in(rules))

    assert 403 not in proxy.statuses
