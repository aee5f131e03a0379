"""`informer watch`, mostly as a process of its own."""

import json
import re
import signal

import pytest

from tests.support.kinds import Account, filled, uninstall
from tests.support.objects import Gate, config_map, new_namespace
from tests.support.proxy import FaultProxy


def test_it_prints_adds_updates_and_deletes_and_ends_quietly_on_ctrl_c(real_cluster, namespace, spawn):
    client = real_cluster.client
    client.create(config_map("unselected", namespace))
    settings = client.create(config_map("settings", namespace, labels={"app": "web"}))
    watch = spawn("-n", namespace, "watch", "cm", "-l", "app=web")
    watch.out.wait_for("ADDED")

    client.patch(settings, {"data": {"n": "\x1b[2J\u202e"}})
    client.delete(settings)
    watch.out.wait_for("DELETED")
    watch.send_signal(signal.SIGINT)

    assert (watch.wait(60), watch.err.text) == (130, "")
    assert re.sub(r"\d\d:\d\d:\d\d ", "", watch.out.text).splitlines() == [
        f"ADDED    {namespace}/settings",
        f"MODIFIED {namespace}/settings",
        r'    data.n: "0" -> "\u001b[2J\u202e"',
        f"DELETED  {namespace}/settings",
    ]


def test_a_secret_that_kubectl_applied_shows_no_value_in_json(real_cluster, namespace, spawn):
    def apply(password):
        secret = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "login"},
            "data": {"p": password},
        }
        real_cluster.kubectl(
            "apply", "--validate=false", "-n", namespace, "-f", "-", input=json.dumps(secret)
        )

    apply("SECRETAA")
    watch = spawn(
        "watch", "secrets", "-A", "--field-selector", f"metadata.namespace={namespace}", "-o", "json"
    )
    watch.out.wait_for("ADDED")
    apply("SECRETBB")
    watch.out.wait_for("MODIFIED")

    assert "SECRET" not in watch.out.wait_for("]}\n")
    added, modified = map(json.loads, watch.out.text.splitlines())
    assert added["object"]["data"] == {"p": "<hidden>"}
    assert {"path": "data.p", "old": "<hidden>", "new": "<hidden>"} in modified["changes"]


def test_it_ends_quietly_when_its_reader_leaves_though_nothing_changes(fake_cluster, spawn):
    fake_cluster.client.create(config_map("a"))
    fake_cluster.client.create(config_map("elsewhere", new_namespace(fake_cluster.client)))
    watch = spawn("watch", "configmaps")
    assert "elsewhere" not in watch.out.wait_for("default/a\n")

    watch.out.close()

    assert (watch.wait(60), watch.err.text) == (141, "")


def test_it_ends_quietly_when_it_writes_to_a_closed_pipe(fake_cluster, spawn):
    watch = spawn("watch", "namespaces")

    watch.out.close()

    assert (watch.wait(60), watch.err.text) == (141, "")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_it_is_unwanted_and_n_is_ignored_for_cluster_kinds(
    fake_cluster, spawn, no_color
):
    watch = spawn("watch", "namespaces", "-n", "shop", terminal=True, NO_COLOR=no_color)

    text = watch.out.wait_for(" default\r\n")

    assert ("\x1b" in text) == ("\x1b[32mADDED" in text) == (not no_color)


def test_a_long_sync_shows_its_progress_on_a_terminal_and_takes_it_back(fake_cluster, spawn):
    for number in range(501):
        fake_cluster.client.create(config_map(f"c{number}"))
    with FaultProxy(fake_cluster) as proxy:
        gate = Gate()
        take_fault = proxy._take_fault
        proxy._take_fault = lambda request: ("continue" in request.query and gate()) or take_fault(request)
        watch = spawn("watch", "cm", "--kubeconfig", proxy.kubeconfig, terminal=True)
        progress = "Listing configmaps: 500 so far"
        try:
            watch.err.wait_for(progress)
        finally:
            gate.open()

        assert re.search(r"so far\r +\rWatching configmaps", watch.err.wait_for("501 now"))


def test_lasting_faults_and_their_end_are_told_on_standard_error(fake_cluster, spawn):
    widgets = filled(fake_cluster.client, "before")
    with FaultProxy(fake_cluster) as proxy:
        watch = spawn("watch", widgets.name, "--kubeconfig", proxy.kubeconfig)
        watch.out.wait_for("default/before")

        proxy.refuse()
        watch.err.wait_for("(retrying)")
        proxy.heal()
        fake_cluster.client.create(widgets.body("after"))
        watch.out.wait_for("default/after")
        watch.err.wait_for("again")
        uninstall(fake_cluster.client, widgets)

        assert watch.err.wait_for("no longer served; waiting for it to return\n").count("(retrying)") == 1


@pytest.mark.parametrize("verbs", [["get"], ["list"]])
def test_a_missing_right_is_one_line_that_says_what_to_grant(
    real_cluster, namespace, informer, monkeypatch, verbs
):
    monkeypatch.setattr("informer._cli.terminal.check_reader", lambda: None)  # pytest's output is no file
    account = Account(real_cluster)
    account.grant("pods", namespace, verbs)

    status, out, err = informer("watch", "pods", "-n", namespace, "--kubeconfig", account.kubeconfig)

    assert (status, out, err.count("\n")) == (1, "", 1)
    assert f'(403 Forbidden). Grant this account "list" and "watch" on pods in "{namespace}"' in err


def test_a_list_that_keeps_failing_is_one_line(fake_cluster, informer, monkeypatch):
    monkeypatch.setattr("informer._cli.watch._LASTING_FAULT", 0.2)
    fake_cluster.fail_next(503, times=1000, resource="pods")

    status, out, err = informer("watch", "pods")

    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "503" in err
