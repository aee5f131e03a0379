"""Controller(condition=...), a raised Requeue, and the Event for a key that keeps failing."""

import asyncio
import contextlib
import dataclasses
import itertools
import pickle
import threading

import pytest

from informer import (
    ApiError,
    Conflict,
    Controller,
    InformerError,
    NotOwned,
    Requeue,
    Shards,
    TerminalError,
    predicates,
    set_condition,
)
from tests.controller.test_status import KINDS, PLAIN_LISTS, Widget, kind
from tests.support.controllers import problems
from tests.support.objects import Widgets
from tests.support.operators import Async, Plain, Stage, secret
from tests.support.waiting import eventually

HOUR = 3600
FINALIZER = "example.com/sites"
SCHEMAS = {
    "subresource": KINDS[True],
    "no subresource": KINDS[False],
    "plain list": PLAIN_LISTS[True],
    "plain list, no subresource": PLAIN_LISTS[False],
}


class Returning(Plain):
    """Returns what the script returns."""

    async def turn(self, obj):
        self.calls += 1
        return await self.script(self, obj) if self.script and obj is not None else None

    def reconcile(self, key, obj):
        return self.finish(self.turn(obj))


class ReturningAsync(Async):
    turn = Returning.turn

    async def reconcile(self, key, obj):
        return await self.turn(obj)


@pytest.fixture(params=[Returning, ReturningAsync], ids=["plain", "async"])
def fake_stage(request, fake_cluster):
    with Stage(fake_cluster, request.param) as stage:
        yield stage


@pytest.fixture
def widget(fake_stage):
    return Widget(fake_stage, KINDS[True])


def run(widget, script=None, **options):
    """Starts an operator, and does not wait for it, since a key that keeps failing is never idle."""
    operator = widget.stage.make(script, of=widget.widgets.name, **{"condition": "Ready", **options})
    return widget.stage.enter_context(operator.running())


def ready(widget):
    """The status and the reason of the condition, if it is up to date."""
    obj = widget.read()
    condition = obj.condition("Ready") or {}
    is_current = condition.get("observedGeneration") == obj.generation
    return (condition["status"], condition["reason"]) if is_current else None


def raising(error):
    async def script(self, obj):
        raise error

    return script


def warnings_of(stage):
    return [each for each in stage.client.list("events", stage.namespace) if each["type"] == "Warning"]


def is_patch(request):
    return request.method == "PATCH"


async def act_on_spec(self, obj):
    await self.do("set_status", obj, {"size": obj.at("spec.size"), "observedGeneration": obj.generation})
    match obj.at("spec.act"):
        case "wait":
            raise Requeue(HOUR, reason="Starting", message="no Pod yet")
        case "fail":
            raise KeyError("hunter2")
        case "give up":
            raise TerminalError("size is odd", reason="BadSpec")


# The condition


@pytest.mark.timeout(120)
@pytest.mark.parametrize(("way", "subresource"), [(Returning, False), (ReturningAsync, True)])
def test_kubectl_wait_is_right_through_success_waiting_failure_and_a_change_of_spec(
    real_cluster, way, subresource
):
    with Stage(real_cluster, way) as stage:
        widget = Widget(stage, KINDS[subresource])

        def kubectl_sees(condition):
            where = f"{widget.widgets.name}/a", f"--namespace={stage.namespace}"
            try:
                real_cluster.kubectl("wait", f"--for=condition={condition}", "--timeout=0", *where)
            except InformerError as error:
                assert "condition not met" in str(error)
                return False
            return True

        with stage.make(act_on_spec, of=widget.widgets.name, condition="Ready").running():
            for act, reason in [("wait", "Starting"), ("fail", "ReconcileFailed"), ("give up", "BadSpec")]:
                stage.client.patch(widget.obj, {"spec": {"act": act}})
                eventually(lambda reason=reason: ready(widget) == ("False", reason))
                assert kubectl_sees("Ready=False")
            stage.client.patch(widget.obj, {"spec": {"act": None}})
            eventually(lambda: ready(widget) == ("True", "Reconciled"))
            assert kubectl_sees("Ready")

        stage.client.patch(widget.obj, {"spec": {"size": 2}})
        assert not kubectl_sees("Ready")
        run(widget, act_on_spec).wait_idle()
        assert kubectl_sees("Ready")


@pytest.mark.parametrize("schema", SCHEMAS)
def test_it_lives_beside_set_status_and_other_writers_and_is_then_silent_also_after_a_restart(
    cluster, schema, caplog
):
    async def script(self, obj):
        conditions = [each for each in obj.at("status.conditions", []) if each["type"] != "Theirs"]
        conditions = set_condition(conditions, "Sized", True, "Done", observed_generation=obj.generation)
        await self.do("set_status", obj, {"observedGeneration": obj.generation, "conditions": conditions})

    with Stage(cluster, Returning) as stage:
        widget = Widget(stage, SCHEMAS[schema])
        with stage.make(script, of=widget.widgets.name, condition="Ready") as operator:
            operator.wait_idle()
        stage.proxy.requests.clear()
        operator = run(widget, script)
        operator.wait_idle()
        assert stage.writes() == []

        theirs = [*widget.read().at("status.conditions"), {"type": "Theirs"}]
        stage.client.patch(widget.obj, {"status": {"conditions": theirs}}, subresource=widget.subresource)
        for size in (2, 3):
            stage.client.patch(widget.obj, {"spec": {"size": size}})
            operator.wait_idle()
            obj = widget.read()
            assert ready(widget) == ("True", "Reconciled")
            assert obj.at("status.observedGeneration") == obj.generation
            assert obj.condition("Sized")["observedGeneration"] == obj.generation
            assert obj.condition("Theirs") == {"type": "Theirs"}

        stage.proxy.requests.clear()
        operator.enqueue(obj)
        operator.wait_idle()
        assert (stage.writes(), problems(caplog)) == ([], [])


@pytest.mark.parametrize("subresource", [True, False], ids=["subresource", "none"])
def test_a_spec_that_changes_during_the_reconcile_is_not_called_ready(fake_stage, subresource):
    widget, seen = Widget(fake_stage, KINDS[subresource]), []

    async def script(self, obj):
        if obj.at("spec.size") == 1:
            fake_stage.client.patch(obj, {"spec": {"size": 2}})
        else:
            seen.append(ready(widget))

    run(widget, script).wait_idle()
    assert (seen[0], ready(widget)) == (None, ("True", "Reconciled"))


def test_two_controllers_both_stay_current_without_a_subresource(fake_stage):
    widget = Widget(fake_stage, KINDS[False])
    operators = [run(widget), run(widget, name="other", condition="Synced")]
    for operator in operators * 2:
        operator.wait_idle()
    obj = widget.read()
    assert obj.at("status.conditions[*].observedGeneration") == [obj.generation] * 2 == [3, 3]


@pytest.mark.parametrize("subresource", [True, False], ids=["subresource", "none"])
def test_a_metadata_only_controller_keeps_it_and_a_steady_object_costs_no_request(fake_stage, subresource):
    async def script(self, obj):
        await self.do("set_status", obj, {"size": 1})

    widget = Widget(fake_stage, KINDS[subresource])
    informer = fake_stage.informer(widget.widgets.name, metadata_only=True)
    with fake_stage.way(informer, script, condition="Ready").running() as operator:
        operator.wait_idle()
        assert ready(widget) == ("True", "Reconciled")
        fake_stage.proxy.requests.clear()
        operator.enqueue(widget.obj)
        operator.wait_idle()
    assert [each.path for each in fake_stage.proxy.requests if "/widgets/a" in each.path] == []


@pytest.mark.parametrize(
    ("result", "is_raised", "expected"),
    [
        (Requeue(HOUR), False, ("True", "Reconciled")),
        (Requeue(HOUR, reason="Starting"), False, ("False", "Starting")),
        (Requeue(HOUR), True, ("False", "Progressing")),
        (TerminalError("no", reason="no such db!"), True, ("False", "NoSuchDb")),
        (NotOwned("taken", 409, "Conflict"), True, ("False", "ReconcileFailed")),
        (Conflict("for ever", 409, "Conflict"), True, ("False", "ReconcileFailed")),
    ],
    ids=repr,
)
def test_each_result_has_its_condition(widget, result, is_raised, expected):
    async def returning(self, obj):
        return result

    run(widget, raising(result) if is_raised else returning)
    assert eventually(lambda: ready(widget)) == expected


def test_a_passing_conflict_leaves_it_alone(widget):
    async def script(self, obj):
        if self.calls < 3:
            raise Conflict("stale", 409, "Conflict")

    run(widget, script).wait_idle()
    assert (ready(widget), len(widget.stage.writes())) == (("True", "Reconciled"), 1)


@pytest.mark.parametrize("subresource", [True, False], ids=["subresource", "none"])
def test_writing_it_wakes_no_key_even_if_the_message_always_changes(fake_stage, subresource):
    async def script(self, obj):
        raise Requeue(HOUR, reason="Waiting", message=f"try {self.calls}")

    widget = Widget(fake_stage, KINDS[subresource])
    operator = run(widget, script)
    operator.wait_idle()
    assert (operator.calls, widget.read().condition("Ready")["message"]) == (1, "try 1")


def test_writing_it_does_not_cut_a_backoff_short(frozen_clock, widget):
    operator = run(widget, raising(KeyError()))
    eventually(lambda: ready(widget))
    widget.stage.client.create(widget.widgets.body("b", widget.stage.namespace))
    eventually(lambda: widget.stage.get(widget.widgets.name, "b").condition("Ready"))
    assert operator.calls == 2


@pytest.mark.parametrize(
    ("error", "reason"),
    [(None, "Reconciled"), (Requeue(HOUR), "Progressing"), (TerminalError("no"), "Failed")],
    ids=repr,
)
def test_a_failed_write_is_repeated_without_another_reconcile(widget, error, reason, caplog):
    widget.stage.proxy.fail_next(403, times=3, match=is_patch)
    operator = run(widget, error and raising(error))
    operator.wait_idle()
    assert (ready(widget)[1], operator.calls) == (reason, 1)
    assert sum("writing the condition Ready fails" in each for each in problems(caplog)) == 1
    assert not any("reconcile failed" in each for each in problems(caplog))


def test_a_change_is_reconciled_and_a_failure_is_logged_while_the_write_keeps_failing(widget, caplog):
    async def script(self, obj):
        if obj.at("spec.size") == 2:
            raise KeyError

    widget.stage.proxy.fail_next(403, times=1000, match=is_patch)
    run(widget, script)
    eventually(lambda: len(widget.stage.writes()) > 1)
    widget.stage.client.patch(widget.obj, {"spec": {"size": 2}})
    eventually(lambda: any(each.exc_info and each.exc_info[0] is KeyError for each in caplog.records))


def test_a_reconcile_that_runs_out_of_time_has_failed(frozen_clock, widget):
    async def script(self, obj):
        frozen_clock.advance(11)
        if isinstance(self, Async):
            await asyncio.Event().wait()

    run(widget, script, reconcile_timeout=10)
    assert eventually(lambda: ready(widget)) == ("False", "ReconcileFailed")
    assert "TimeoutError" in widget.read().condition("Ready")["message"]


def test_the_time_to_write_it_is_not_part_of_reconcile_timeout(frozen_clock, widget, caplog):
    widget.stage.before_next("PATCH", lambda: frozen_clock.advance(2))
    operator = run(widget, reconcile_timeout=1)
    operator.wait_idle()
    assert (ready(widget), operator.calls, problems(caplog)) == (("True", "Reconciled"), 1, [])


def test_it_is_written_under_shards_but_not_once_the_shard_is_lost(widget):
    stage = widget.stage
    shards = Shards("sites", count=1, namespace=stage.namespace, client=stage.client)

    async def script(self, obj):
        if obj.at("spec.size") == 2:
            began.set()
            eventually(lambda: not shards.held)

    began = threading.Event()
    with shards, stage.make(script, of=widget.widgets.name, condition="Ready", leader=shards).running():
        eventually(lambda: ready(widget) == ("True", "Reconciled"))
        stage.client.patch(widget.obj, {"spec": {"size": 2}})
        eventually(began.is_set)
        stage.client.patch(stage.get("leases", "sites-shard-0"), {"spec": {"holderIdentity": "rival"}})
        eventually(lambda: not shards.held)
    assert (ready(widget), len(stage.writes())) == (None, 1)


def test_it_is_false_from_the_start_of_a_deletion_and_finalize_can_raise_requeue(widget):
    seen = []

    class Finalizing(widget.stage.way):
        def finalize(self, obj):
            seen.append(ready(widget))
            if len(seen) == 1:
                raise Requeue(reason="Draining")

    widget.stage.way = Finalizing
    widget.stage.client.patch(widget.obj, {"metadata": {"finalizers": ["example.com/other"]}})
    operator = run(widget, finalizer=FINALIZER, predicate=predicates.generation_changed)
    operator.wait_idle()
    widget.stage.client.delete(widget.obj)
    operator.wait_idle()
    assert [*seen, ready(widget)] == [("False", "Deleting"), ("False", "Draining"), ("False", "Deleting")]
    assert list(widget.read().finalizers) == ["example.com/other"]


@pytest.mark.parametrize("missing", ["conditions", "observedGeneration"])
@pytest.mark.parametrize("subresource", [True, False], ids=["subresource", "none"])
def test_a_schema_that_drops_it_is_reported_once_and_costs_no_more_requests(
    cluster, subresource, missing, caplog
):
    widgets = kind(subresource=subresource)
    status = widgets.crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
    fields = {
        name: {"type": "string"} for name in ("type", "status", "reason", "message", "lastTransitionTime")
    }
    conditions = {"type": "array", "items": {"type": "object", "properties": fields}}
    status["properties"] = (
        {"size": {"type": "integer"}} if missing == "conditions" else {"conditions": conditions}
    )
    with Stage(cluster, Returning) as stage:
        widget = Widget(stage, widgets)
        operator = run(widget)
        for _ in range(3):
            operator.enqueue(widget.obj)
            operator.wait_idle()
        [warning] = problems(caplog)
        assert "in the CRD's schema" in warning
        assert len(stage.writes()) == 1


def test_set_status_refuses_to_contradict_it(widget):
    operator = run(widget)
    operator.wait_idle()
    with pytest.raises(ValueError, match="the controller keeps it"):
        operator.call("set_status", widget.read(), {"conditions": set_condition([], "Ready", False, "Mine")})


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"condition": True}, TypeError, "such as 'Ready'"),
        ({"condition": ""}, ValueError, "such as 'Ready'"),
        ({"condition": "is ready"}, ValueError, "such as 'Ready'"),
        ({"name": "n" * 122}, ValueError, "at most 121 bytes"),
        ({"name": "é" * 61}, ValueError, "at most 121 bytes"),
        ({"name": "two\nlines"}, ValueError, "printable"),
    ],
)
def test_a_bad_type_or_name_is_refused_at_construction(maps, options, error, text):
    with pytest.raises(error, match=text):
        Plain(maps, None, **options)


def test_the_longest_name_is_accepted_by_the_server(real_cluster):
    with Stage(real_cluster, Returning) as stage:
        widget = Widget(stage, KINDS[True])
        run(widget, act_on_spec, name="n" * 121).wait_idle()
        assert (widget.read().at("status.size"), ready(widget)) == (1, ("True", "Reconciled"))


# The Event


def test_from_the_third_failure_an_event_names_the_error_and_quotes_nothing(widget):
    details = {"causes": [{"field": "spec.env[0].value", "message": "hunter2"}]}
    errors = [ApiError("hunter2", 422, "Invalid", details=details), KeyError("hunter2")]

    async def script(self, obj):
        if self.calls <= 4:
            raise ExceptionGroup("hunter2", errors)
        messages.append(obj.condition("Ready")["message"])

    messages = []
    run(widget, script).wait_idle()
    [event] = warnings_of(widget.stage)
    assert (event["reason"], event["count"], event["message"]) == ("ReconcileFailed", 2, messages[0])
    assert "ApiError (422 Invalid at spec.env[0].value); KeyError" in event["message"]
    assert "hunter2" not in event["message"]


def test_the_event_needs_no_condition_and_a_success_starts_the_count_again(fake_stage):
    results = itertools.chain(
        [KeyError, KeyError, Requeue, KeyError, KeyError, OSError], itertools.repeat(None)
    )

    async def script(self, obj):
        if error := next(results):
            raise error

    fake_stage.owner()
    fake_stage.start(script)
    [event] = warnings_of(fake_stage)
    assert (event["count"], "OSError" in event["message"]) == (1, True)


# Requeue


def test_a_raised_requeue_is_no_failure_and_comes_again_on_time_but_prunes_nothing(
    frozen_clock, fake_stage, caplog
):
    @contextlib.contextmanager
    def helper():
        yield

    async def script(self, obj):
        await self.do("prune", obj, keep=[])
        if self.calls == 1:
            await self.do("ensure", secret("old"), obj)
        elif "done" not in obj["data"]:
            with helper():
                raise Requeue(after=30)

    owner = fake_stage.owner(a="1")
    operator = fake_stage.start(script, "secrets")
    calls = operator.calls
    frozen_clock.advance(29)
    operator.wait_idle()
    assert operator.calls == calls
    frozen_clock.advance(1)
    eventually(lambda: operator.calls == calls + 1)
    operator.wait_idle()
    assert (fake_stage.names(), problems(caplog)) == (["old"], [])

    fake_stage.client.patch(owner, {"data": {"done": "yes"}})
    operator.wait_idle()
    assert fake_stage.names() == []


def test_a_raised_requeue_leaves_on_a_finalizer_that_is_no_longer_needed(maps, client):
    class Retiring(Controller):
        def reconcile(self, key, obj):
            raise Requeue(HOUR)

        def finalize(self, obj):
            pass

        def needs_finalizer(self, obj):
            return False

    client.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "finalizers": [FINALIZER]}}
    )
    with Retiring(maps, finalizer=FINALIZER) as controller:
        controller.wait_idle()
    assert list(client.get("configmaps", "a").finalizers) == [FINALIZER]


@pytest.mark.parametrize(("other", "reason"), [(Requeue(HOUR), "Starting"), (KeyError(), "ReconcileFailed")])
def test_requeues_out_of_a_task_group_count_unless_another_task_has_failed(fake_cluster, other, reason):
    async def script(self, obj):
        async with asyncio.TaskGroup() as group:
            for error in (other, Requeue(2 * HOUR, reason="Starting")):
                group.create_task(raising(error)(self, obj))

    with Stage(fake_cluster, ReturningAsync) as stage:
        widget = Widget(stage, Widgets())
        run(widget, script)
        assert eventually(lambda: ready(widget)) == ("False", reason)


def test_a_requeue_is_still_a_frozen_value():
    requeue = Requeue(3, reason="Starting", message="soon")
    assert Requeue(3) == Requeue(after=3) != requeue
    assert len({Requeue(), Requeue(0)}) == 1
    assert pickle.loads(pickle.dumps(requeue)) == requeue == dataclasses.replace(requeue)
    with pytest.raises(AttributeError):
        requeue.after = 4
    with pytest.raises(ValueError, match="message="):
        Requeue(reason="no Pod yet")
