"""The programs of docs/recipes.md stay right when a step fails and when the process restarts."""

import base64
from datetime import datetime, timedelta

import pytest
import yaml

from informer import Requeue
from tests.docs import pages
from tests.docs.programs import code_under, running
from tests.support.waiting import eventually

RESIZER = code_under("recipes.md", "Act once for each change of a field")
WORKFLOW = code_under("recipes.md", "A workflow of several steps")
TIMERS = code_under("recipes.md", "Two timers on one kind")
PASSWORDS = code_under("recipes.md", "A generated password")
ROLLOUTS = code_under("recipes.md", "A rollout when a Secret changes")


@pytest.fixture
def client(fake_cluster):
    fake_cluster.install_crd(yaml.safe_load(pages.blocks(pages.ROOT / "docs/recipes.md", "yaml")[0]))
    return fake_cluster.client


@pytest.fixture
def db(client):
    spec = {"size": 1, "secretName": "login"}
    return client.create(
        {"apiVersion": "example.com/v1", "kind": "Database", "metadata": {"name": "db"}, "spec": spec}
    )


class Calls(list):
    """Stands for work outside the cluster. It records each call's arguments, apart from the Database."""

    def __init__(self, then=lambda: None):
        self.then = then

    def __call__(self, db, *arguments):
        self.append(arguments)
        self.then()


def fail():
    raise OSError("the reply was lost")


def test_each_change_of_the_field_is_handled_once_across_other_edits_and_restarts(client, db):
    resize = Calls()
    with running(RESIZER, resize=resize) as program:
        for change in ({"size": 1}, {"size": 2}, {"colour": "red"}, {"size": 1}):
            client.patch(db, {"spec": change})
            program.settle()
    with running(RESIZER, resize=resize) as program:
        program.settle()
    client.patch(db, {"spec": {"size": 2}})
    with running(RESIZER, resize=resize) as program:
        program.settle()

    assert [(old, new) for old, new, _ in resize] == [(0, 1), (1, 2), (2, 1), (1, 2)]
    assert len({request_id for _, _, request_id in resize}) == 4
    assert client.get("databases", "db")["status"] == {"size": 2}


def test_an_interrupted_change_keeps_its_id_and_is_undone_if_the_field_was_changed_back(client, db):
    with running(RESIZER) as program:
        program.settle()
    client.patch(db, {"spec": {"size": 2}})
    with running(RESIZER, resize=(interrupted := Calls(then=fail))):
        eventually(lambda: len(interrupted) >= 2)
    client.patch(db, {"spec": {"size": 1}})

    with running(RESIZER, resize=(resize := Calls())) as program:
        program.settle()

    assert [(old, new) for old, new, _ in resize] == [(1, 2), (2, 1)]
    assert set(interrupted) == {resize[0]}


def test_a_change_whose_status_write_fails_is_repeated_with_the_same_id(fake_cluster, client, db):
    def refuse_the_first_record():
        if len(resize) == 1:
            fake_cluster.fail_next(403, method="PATCH", resource="databases")

    with running(RESIZER, resize=(resize := Calls(then=refuse_the_first_record))) as program:
        program.settle()

    assert resize == [(0, 1, f"{db.uid}-1")] * 2


@pytest.mark.parametrize("obstacle", [OSError("no data"), Requeue(after=0.01)], ids=["fails", "waits"])
def test_a_workflow_continues_after_a_restart_with_the_step_that_did_not_finish(client, db, obstacle):
    def stumble():
        raise obstacle

    def ready():
        return client.get("databases", "db").condition("Ready")["status"]

    disk, stuck, data, announce = Calls(), Calls(then=stumble), Calls(), Calls()
    with running(WORKFLOW, create_disk=disk, load_data=stuck, announce=announce):
        eventually(lambda: len(stuck) >= 2)
    assert (len(disk), len(announce), ready()) == (1, 0, "False")

    for _ in range(2):
        with running(WORKFLOW, create_disk=disk, load_data=data, announce=announce) as program:
            program.settle()
        assert (len(disk), len(data), len(announce), ready()) == (1, 1, 1, "True")


@pytest.fixture
def time_of_day(clock):
    """A stand-in for the class `datetime`. Its time moves only at `advance`, which moves `clock` too.

    The library's clock is not frozen, because the two timers' status writes can collide and then pause.
    """

    class TimeOfDay(datetime):
        seconds = 0

        @classmethod
        def now(cls, zone):
            return datetime(2030, 1, 1, tzinfo=zone) + timedelta(seconds=cls.seconds)

        @classmethod
        def advance(cls, seconds):
            cls.seconds += seconds
            clock.advance(seconds)

    return TimeOfDay


@pytest.fixture
def timers(time_of_day):
    # The timers are given their functions while the program loads, which is before any replacement.
    code = TIMERS.replace("3600, back_up)", "3600, lambda db: back_up(db))")
    code = code.replace("60, check)", "60, lambda db: check(db))")
    return lambda back_up, check: running(code, datetime=time_of_day, back_up=back_up, check=check)


def test_timers_keep_their_own_schedules_across_edits_and_restarts(timers, time_of_day, client, db):
    backups, checks = Calls(), Calls()
    with timers(backups, checks) as program:
        program.settle()
        client.patch(db, {"spec": {"size": 2}})
        program.settle()
    time_of_day.advance(59)
    with timers(backups, checks) as program:
        program.settle()
        assert (len(backups), len(checks)) == (1, 1)

        time_of_day.advance(1)
        eventually(lambda: len(checks) == 2)
        program.settle()
        assert (len(backups), len(checks)) == (1, 2)
    time_of_day.advance(3540)
    with timers(backups, checks) as program:
        program.settle()
        assert (len(backups), len(checks)) == (2, 3)


def test_a_failing_timer_is_retried_and_does_not_hold_up_the_other(timers, time_of_day, client, db):
    backups, checks = Calls(then=fail), Calls()
    with timers(backups, checks) as program:
        eventually(lambda: backups)
        program.controllers[1].wait_idle()

        time_of_day.advance(60)
        eventually(lambda: len(checks) >= 2 and len(backups) >= 2)

    assert client.get("databases", "db").at("status.backupTime") is None


def test_only_the_stored_password_is_ever_used_until_its_secret_is_deleted(fake_cluster, client, db):
    def stored():
        return (base64.b64decode(client.get("secrets", "db-password").at("data.password")).decode(),)

    fake_cluster.fail_next(403, method="PATCH", resource="secrets")
    with running(PASSWORDS, set_password=(interrupted := Calls(then=fail))):
        eventually(lambda: len(interrupted) >= 2)
    with running(PASSWORDS, set_password=(used := Calls())) as program:
        program.settle()
        assert {*interrupted, *used} == {stored()}

        client.delete(client.get("secrets", "db-password"))
        program.settle()
        assert used[0] != used[-1] == stored()


def test_the_pod_template_changes_with_the_secrets_data_and_with_nothing_else(fake_cluster, client, db):
    def template():
        program.settle()
        return client.get("deployments", "db").at("spec.template")

    with running(ROLLOUTS) as program:
        program.settle()
        assert client.list("deployments") == []
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login"}}
        secret = client.create({**body, "stringData": {"password": "one"}})
        first = template()

        client.patch(secret, {"metadata": {"labels": {"team": "a"}}})
        assert template() == first

        fake_cluster.fail_next(403, method="PATCH", resource="deployments")
        client.patch(secret, {"stringData": {"password": "two"}})
        assert (second := template()) != first
    with running(ROLLOUTS) as program:
        assert template() == second
    client.patch(secret, {"stringData": {"password": "three"}})
    with running(ROLLOUTS) as program:
        assert template() not in (first, second)
