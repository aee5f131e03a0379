"""set_status: on both clusters, from plain and from async reconciles."""

import copy
from dataclasses import dataclass

import pytest

from informer import Conflict, NotFound, Unreachable, set_condition
from tests.support.controllers import problems
from tests.support.objects import Widgets
from tests.support.operators import Plain, Stage
from tests.support.waiting import eventually

CONDITIONS = {
    "type": "array",
    "x-kubernetes-list-type": "map",
    "x-kubernetes-list-map-keys": ["type"],
    "items": {"type": "object", "required": ["type"], "properties": {"type": {"type": "string"}}},
}
for field in ("status", "reason", "message", "lastTransitionTime", "observedGeneration"):
    CONDITIONS["items"]["properties"][field] = {"type": "integer" if "Gen" in field else "string"}
STATUS = {
    name: {"type": "integer"} for name in ("size", "extra", "theirs", "observedGeneration", "regenerations")
}
STATUS |= {"hosts": {"type": "array", "items": {"type": "string"}}, "conditions": CONDITIONS}
STATUS["pages"] = {"type": "object", "additionalProperties": {"type": "string"}}


def kind(*, subresource, plain=False):
    widgets = Widgets()
    spec = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = widgets.crd["spec"]["versions"][0]
    status = STATUS | ({"conditions": {"type": "array", "items": CONDITIONS["items"]}} if plain else {})
    properties = {"spec": spec, "status": {"type": "object", "properties": status}}
    version["schema"] = {"openAPIV3Schema": {"type": "object", "properties": properties}}
    if not subresource:
        del version["subresources"]
    return widgets


KINDS = {True: kind(subresource=True), False: kind(subresource=False)}
SCHEMALESS = Widgets()
PLAIN_LISTS = {each: kind(subresource=each, plain=True) for each in (True, False)}


class Widget:
    def __init__(self, stage, widgets):
        self.stage, self.widgets = stage, widgets
        self.subresource = "status" if "subresources" in widgets.crd["spec"]["versions"][0] else None
        if not stage.client.list("crds", field_selector=f"metadata.name={widgets.name}"):
            stage.cluster.install_crd(widgets.crd)
        self.obj = self.create()

    def create(self):
        return self.stage.client.create(self.widgets.body("a", self.stage.namespace))

    def start(self, script=None, **options):
        return self.stage.start(script, of=self.widgets.name, **options)

    def read(self):
        return self.stage.get(self.widgets.name, "a")

    def others_write(self, **status):
        body = {**self.widgets.body("a", self.stage.namespace), "status": status}
        del body["spec"]
        return self.stage.client.apply(body, field_manager="others", force=True, subresource=self.subresource)


@pytest.fixture(params=[True, False], ids=["subresource", "none"])
def widget(request, stage):
    return Widget(stage, KINDS[request.param])


async def report(self, obj):
    ours = [each for each in obj.at("status.conditions", []) if each["type"] == "Ready"]
    conditions = set_condition(ours, "Ready", True, "Up", observed_generation=obj.generation)
    status = {"size": obj.at("spec.size"), "observedGeneration": obj.generation, "conditions": conditions}
    await self.do("set_status", obj, status)


def is_observed(obj):
    return (
        obj.generation == obj.at("status.observedGeneration") == obj.condition("Ready")["observedGeneration"]
    )


def test_our_part_becomes_equal_and_others_fields_stay(widget):
    @dataclass
    class Status:
        size: int
        extra: int | None = None

    operator, theirs = widget.start(), {"theirs": 1, "conditions": [{"type": "Theirs"}]}
    widget.others_write(**theirs)

    ours = {"size": 1, "extra": 1, "hosts": ["a", "b"], "conditions": [{"type": "Ready"}]}
    assert len(operator.call("set_status", widget.obj, ours).at("status.conditions")) == 2
    assert operator.call("set_status", widget.obj, {**ours, "hosts": ["c"]}).at("status.hosts") == ["c"]
    assert operator.call("set_status", widget.obj, Status(2))["status"] == {**theirs, "size": 2}
    assert operator.call("set_status", widget.obj, {})["status"] == theirs
    assert widget.read()["spec"] == {"size": 1}


def test_a_status_or_a_map_or_list_in_it_can_be_emptied(widget):
    operator = widget.start()
    full = {"size": 1, "pages": {"a": "1"}, "hosts": ["a"], "conditions": [{"type": "Ready"}]}
    for emptier in (
        {**full, "pages": {}},
        {**full, "conditions": [], "hosts": []},
        {"size": 1},
        {"pages": {}},
        {},
    ):
        assert operator.call("set_status", widget.obj, full)["status"] == full
        stored = operator.call("set_status", widget.obj, emptier).get("status", {})
        assert {"conditions": [], **stored} == {"conditions": [], **emptier}  # the server drops such a list


def test_a_map_that_no_schema_describes_can_be_emptied_too(stage):
    widget = Widget(stage, SCHEMALESS)
    operator = widget.start()
    for status in ({"pages": {"a": 1}}, {"pages": {}}, {"pages": {"a": {"b": 1}}}, {"size": 1}):
        assert operator.call("set_status", widget.obj, status)["status"] == status


def test_it_follows_each_change_with_one_write_and_is_then_silent_also_after_a_restart(widget, stage, caplog):
    with stage.make(report, of=widget.widgets.name).running() as operator:
        operator.wait_idle()
        assert (is_observed(widget.read()), len(stage.writes())) == (True, 1)

        stage.client.patch(widget.obj, {"spec": {"colour": "red"}})
        operator.wait_idle()
        assert (is_observed(widget.read()), len(stage.writes())) == (True, 2)

    operator = widget.start(report, resync=0.02)
    before, calls = len(stage.proxy.requests), operator.calls
    eventually(lambda: operator.calls > calls + 3)
    assert (stage.proxy.requests[before:], len(stage.writes()), problems(caplog)) == ([], 2, [])


def test_others_fields_cause_no_write_and_drift_in_ours_is_undone(widget, stage):
    operator = widget.start(lambda self, obj: self.do("set_status", obj, {"size": 1}))
    for number in range(3):
        widget.others_write(theirs=number)
        operator.wait_idle()
    assert len(stage.writes()) == 1

    widget.others_write(theirs=2, size=7)
    operator.wait_idle()

    assert widget.read()["status"] == {"size": 1, "theirs": 2}


def test_beside_others_conditions_a_restart_changes_nothing(widget, stage):
    widget.others_write(conditions=[{"type": "Theirs"}])
    with stage.make(report, of=widget.widgets.name).running() as operator:
        operator.wait_idle()
    before = widget.read()

    widget.start(report)

    assert (widget.read(), len(stage.writes())) == (before, 2)


def test_two_writes_in_one_reconcile_both_count_and_end_there(widget, stage):
    async def script(self, obj):
        if obj.at("status.size") != 2 or obj.at("spec.again") != obj.at("status.extra"):
            await self.do("set_status", obj, {"size": 0, "observedGeneration": obj.generation})
        extra = {"extra": 1} if obj.at("spec.again") else {}
        await self.do("set_status", obj, {"size": 2, "observedGeneration": obj.generation, **extra})

    operator = widget.start(script)
    stage.client.patch(widget.obj, {"spec": {"again": 1}})
    operator.wait_idle()

    assert (widget.read().at("status.size"), len(stage.writes())) == (2, 4)


def test_a_spec_that_changes_during_the_write_is_still_followed(widget, stage):
    stage.before_next("PATCH", lambda: stage.client.patch(widget.obj, {"spec": {"colour": "red"}}))
    widget.start(report)
    assert widget.read().at("status.observedGeneration") >= 2


@pytest.mark.parametrize("when", ["long before", "at the last moment"])
def test_a_successor_is_never_touched_and_nothing_is_brought_back(widget, stage, when):
    operator, successors = widget.start(), []

    def replace():
        stage.client.delete(widget.obj)
        successors.append(widget.create())

    replace() if when == "long before" else stage.before_next("PATCH", replace)
    operator.wait_idle()
    with pytest.raises(Conflict, match="belongs to another object"):
        operator.call("set_status", widget.obj, {"size": 1})
    assert [widget.read()] == successors

    stage.client.delete(successors[0])
    with pytest.raises(NotFound):
        operator.call("set_status", successors[0], {"size": 1})
    assert stage.names(widget.widgets.name) == []


def test_it_goes_on_working_when_the_kind_gains_the_subresource(stage):
    widget = Widget(stage, kind(subresource=False))
    operator = widget.start()
    operator.call("set_status", widget.obj, {"size": 1})
    crd = copy.deepcopy(widget.widgets.crd)
    crd["spec"]["versions"][0]["subresources"] = {"status": {}}
    stage.cluster.install_crd(crd)
    eventually(lambda: stage.client.patch(widget.obj, {"status": {"size": None}}).at("status.size"))

    assert eventually(lambda: operator.call("set_status", widget.read(), {"size": 2}).at("status.size") == 2)


def test_it_works_on_a_built_in_kind_that_no_informer_holds_and_refuses_what_is_no_status(stage):
    service = stage.client.create(stage.body("Service", "a", spec={"clusterIP": "None"}))
    operator = stage.start()
    conditions = set_condition(None, "Ready", True, "Up", "fine")

    written = operator.call("set_status", service, {"conditions": conditions})

    assert written.at("status.conditions") == conditions
    assert operator.call("set_status", written, {"conditions": conditions}) == written
    assert len(stage.writes()) == 1
    with pytest.raises(TypeError, match="for the status, not list"):
        operator.call("set_status", service, conditions)


def condition(type, reason="Up"):
    return {"type": type, "status": "True", "reason": reason}


def reasons(obj):
    return {each["type"]: each["reason"] for each in obj.at("status.conditions", [])}


@pytest.fixture(params=[True, False], ids=["subresource", "none"])
def plain(request, stage):
    """A Widget whose conditions are a plain list, which an apply replaces whole."""
    return Widget(stage, PLAIN_LISTS[request.param])


@pytest.mark.parametrize("informer", [{}, {"metadata_only": True}], ids=["whole", "metadata"])
def test_in_a_plain_list_others_conditions_stay_also_when_ours_are_left_out(plain, stage, informer):
    widgets = stage.informer(plain.widgets.name, **informer)
    operator = stage.enter_context(stage.way(widgets, None).running())
    plain.others_write(conditions=[condition("Theirs")])
    operator.wait_idle()

    for status, expected in [
        ({"conditions": [condition("Ready")]}, {"Theirs": "Up", "Ready": "Up"}),
        ({"conditions": [condition("Ready", "Again")]}, {"Theirs": "Up", "Ready": "Again"}),
        ({"conditions": []}, {"Theirs": "Up", "Ready": "Again"}),
        ({"size": 1}, {"Theirs": "Up", "Ready": "Again"}),
        ({}, {"Theirs": "Up", "Ready": "Again"}),
    ]:
        operator.call("set_status", widgets.get("a"), status)
        assert reasons(plain.read()) == expected


def test_a_condition_that_is_added_to_a_plain_list_at_the_last_moment_stays(plain, stage):
    operator = plain.start()
    stage.before_next("PATCH", lambda: plain.others_write(conditions=[condition("Theirs")]))

    written = operator.call("set_status", plain.obj, {"conditions": [condition("Ready")]})

    assert reasons(written) == {"Theirs": "Up", "Ready": "Up"}


def test_a_status_with_no_conditions_does_not_come_to_own_a_plain_list(plain, stage):
    plain.others_write(conditions=[condition("Theirs")])
    plain.start().call("set_status", plain.obj, {"size": 1})
    theirs = {
        **plain.widgets.body("a", stage.namespace),
        "status": {"conditions": [condition("Theirs", "New")]},
    }

    written = stage.client.apply(theirs, field_manager="others", subresource=plain.subresource)

    assert (reasons(written), written.at("status.size")) == ({"Theirs": "New"}, 1)


def test_two_controllers_share_a_plain_list_and_then_fall_silent(plain, stage):
    def reports(type):
        return lambda self, obj: self.do("set_status", obj, {"conditions": [condition(type)]})

    operators = [plain.start(reports(name), name=name.lower(), resync=0.02) for name in ("Red", "Blue")]
    operators[0].wait_idle()
    before, calls = len(stage.proxy.requests), operators[0].calls
    eventually(lambda: operators[0].calls > calls + 3)

    assert reasons(plain.read()) == {"Red": "Up", "Blue": "Up"}
    assert (stage.proxy.requests[before:], len(stage.writes())) == ([], 2)


def test_in_a_keyed_list_a_type_that_is_no_longer_passed_goes_and_others_stay_theirs(widget):
    operator = widget.start()
    widget.others_write(conditions=[condition("Theirs")])
    operator.call("set_status", widget.obj, {"conditions": [condition("Ready"), condition("Busy")]})
    operator.call("set_status", widget.obj, {"conditions": [condition("Ready")]})

    assert reasons(widget.others_write(theirs=1)) == {"Ready": "Up"}


@pytest.mark.parametrize("kinds", [KINDS, PLAIN_LISTS], ids=["keyed", "plain"])
def test_handing_back_all_conditions_does_not_undo_a_change_made_at_the_last_moment(stage, kinds):
    widget = Widget(stage, kinds[True])
    operator, obj = widget.start(), widget.others_write(conditions=[condition("Theirs"), condition("Brief")])
    stage.before_next("PATCH", lambda: widget.others_write(conditions=[condition("Theirs", "New")]))

    conditions = set_condition(obj.at("status.conditions"), "Ready", True, "Up")
    written = operator.call("set_status", obj, {"conditions": conditions})

    assert reasons(written) == {"Theirs": "New", "Ready": "Up"}


def test_a_field_whose_name_has_generation_in_it_is_stored_like_any_other(widget):
    operator = widget.start()
    for number in (2, 3, 2, 1, 5, 6):
        operator.call("set_status", widget.read(), {"regenerations": number})
        assert widget.read().at("status.regenerations") == number


def test_kubectl_wait_returns_on_a_kind_with_no_status_subresource(real_cluster):
    with Stage(real_cluster, Plain) as stage:
        widget = Widget(stage, KINDS[False])
        operator = widget.start(report)
        for change in ({"spec": {"size": 2}}, {"status": {"theirs": 1}}, {"spec": {"colour": "red"}}):
            stage.client.patch(widget.obj, change)
            operator.wait_idle()
            assert is_observed(widget.read())
        arguments = [
            "--for=condition=Ready",
            f"{widget.widgets.name}/a",
            "-n",
            stage.namespace,
            "--timeout=20s",
        ]
        assert "condition met" in real_cluster.kubectl("wait", *arguments)


def test_a_spec_that_the_reconcile_has_not_seen_is_never_reported_as_observed(widget, stage):
    operator = widget.start()
    stage.before_next("PATCH", lambda: stage.client.patch(widget.obj, {"spec": {"size": 2}}))

    written = operator.call("set_status", widget.obj, {"observedGeneration": widget.obj.generation})

    assert written.at("status.observedGeneration") == 1 < written.generation


@pytest.mark.parametrize("kinds", [KINDS, PLAIN_LISTS], ids=["keyed", "plain"])
@pytest.mark.parametrize("shares_a_field", [False, True])
def test_two_controllers_that_write_observed_generation_do_not_chase_each_other(stage, kinds, shares_a_field):
    def reports(type):
        def script(self, obj):
            status = {"conditions": [condition(type) | {"observedGeneration": obj.generation}]}
            shared = {"observedGeneration": obj.generation} if shares_a_field else {}
            return self.do("set_status", obj, status | shared)

        return script

    widget = Widget(stage, kinds[False])
    operators = [widget.start(reports(name), name=name.lower(), resync=0.02) for name in ("Red", "Blue")]
    for each in operators * 3:
        each.wait_idle()
    changed = stage.client.patch(widget.obj, {"spec": {"size": 2}})
    for each in operators * 3:
        each.wait_idle()
    before, calls = len(stage.proxy.requests), operators[0].calls
    eventually(lambda: operators[0].calls > calls + 3)

    assert stage.proxy.requests[before:] == []
    assert widget.read().generation <= changed.generation + 4
    assert min(widget.read().at("status.conditions[*].observedGeneration")) > changed.generation


def test_after_a_write_whose_reply_was_lost_the_next_is_sent_though_the_cache_is_behind(widget, stage):
    operator = widget.start()
    ready = operator.call("set_status", widget.obj, {"size": 1})
    operator.wait_idle()
    stage.proxy.hold_watches()
    stage.proxy.cut_next(10, match=lambda request: request.method == "PATCH")
    with pytest.raises(Unreachable):
        operator.call("set_status", ready, {"size": 2})
    assert widget.read().at("status.size") == 2

    operator.call("set_status", ready, {"size": 1})

    assert widget.read().at("status.size") == 1
