"""Flags, help, and a user's mistakes."""

import socket
import subprocess
import sys

import pytest

from informer import __version__
from informer._cli.arguments import parse


def test_kubectls_flags_mean_the_same_before_and_after_the_command():
    flags = [
        "--kubeconfig=k",
        "--context",
        "c",
        "-n",
        "shop",
        "-A",
        "-lapp=web",
        "--field-selector=a=b",
        "-ojson",
    ]

    before, after = parse([*flags, "watch", "pods"]), parse(["watch", "pods", *flags])

    assert before == after == parse([*flags[:3], "watch", *flags[3:], "pods"])
    assert (before.context, before.namespace, before.selector, before.output) == (
        "c",
        "shop",
        "app=web",
        "json",
    )


@pytest.mark.parametrize(("age", "seconds"), [("0", 0), ("90s", 90), ("1h30m", 5400), ("2d", 172800)])
def test_ages_are_spelled_as_for_kubectl(age, seconds):
    assert parse(["stuck", "--older-than", age]).older_than == seconds


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ([], "stuck"),
        (["--version"], f"informer {__version__}\n"),
        (["watch", "--help"], "informer watch pods"),
        (["stuck", "-h"], "--remove FINALIZER"),
        (["demo", "--help"], "--real"),
    ],
)
def test_help_and_version_need_no_cluster(informer, arguments, shown):
    status, out, err = informer(*arguments)

    assert (status, err) == (0, "")
    assert shown in out


def test_help_imports_nothing_heavy():
    code = "import sys, informer._cli as c\ntry: c.main(['-h'])\nexcept SystemExit: print(*sys.modules)"

    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()

    assert "informer._cli.arguments" in modules
    assert not {"kubernetes", "urllib3", "msgspec", "structlog", "asyncio"} & set(modules)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["wach", "pods"], 2, "invalid choice: 'wach'"),
        (["watch"], 2, "RESOURCE"),
        (["watch", "pods", "-o", "yaml"], 2, "json"),
        (["watch", "pods", "--all"], 2, "unrecognized arguments: --all"),
        (["stuck", "--yes"], 2, "--yes goes with --remove"),
        (["stuck", "--remove", ""], 2, "name of a finalizer"),
        (["stuck", "--older-than", "5"], 2, "like 90s"),
        (["-n", "shop", "demo"], 2, "a cluster of its own"),
        (["watch", "podz"], 1, "Did you mean pods"),
        (["watch", "pods/web"], 1, "not a resource"),
        (["watch", "pods", "-l", "a in ("], 1, "selector"),
        (["watch", "pods", "--field-selector", "spec.colour=red"], 1, "spec.colour"),
        (["watch", "pods", "-n", "Not A Name"], 1, "Not A Name"),
        (["watch", "pods", "--context", "nowhere"], 1, "nowhere"),
        (["stuck", "--kubeconfig", "/no/such\x1b/file"], 1, "/no/such"),
        (["stuck", "--field-selector", "status.phase=Failed"], 1, "metadata.name"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(informer, fake_cluster, arguments, status, cause):
    result = informer(*arguments)

    assert (result.status, result.out) == (status, "")
    assert result.err.startswith("error: ")
    assert result.err[:-1].isprintable()
    assert cause in result.err


@pytest.mark.parametrize("command", [["watch", "pods"], ["stuck"]])
def test_no_kubeconfig_is_one_line(informer, command):
    status, _, err = informer(*command)

    assert (status, err.count("\n")) == (1, 1)
    assert "kubeconfig" in err.lower()


@pytest.mark.parametrize("listening", [False, True], ids=["down", "silent"])
@pytest.mark.parametrize("command", [["watch", "pods"], ["stuck"]])
def test_a_server_that_does_not_answer_is_one_line(
    informer, fake_cluster, tmp_path, monkeypatch, command, listening
):
    monkeypatch.setattr("informer._client.discovery._TIMEOUT", 0.1)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        kubeconfig = tmp_path / "config"
        kubeconfig.write_text(
            fake_cluster.kubeconfig.read_text().replace(fake_cluster.url, f"http://{address}")
        )

        status, _, err = informer("--kubeconfig", kubeconfig, *command)

    assert (status, err.count("\n")) == (1, 1)
    assert address in err
