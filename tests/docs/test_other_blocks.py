"""Runs or checks each block of the manual that is not a Python program: commands, their output, and YAML.

test_examples.py runs the `python` blocks, and test_tutorial.py runs every block of the tutorial. Any other
block needs a test here that is marked with `checks`, or an entry in CHECKED_ELSEWHERE. A guard at the end
fails for a block that has neither.
"""

import os
import re
import shlex
import subprocess
import sys
import urllib.request
from datetime import UTC, datetime

import pytest
import yaml

from informer.testing._control_plane import programs
from tests.docs import pages, shell
from tests.docs.programs import code_under
from tests.support import installing
from tests.support.objects import config_map
from tests.support.waiting import eventually

BLOCKS = [(page, block) for page in (pages.README, *pages.MANUAL) for block in pages.every_block(page)]
CHECKED = set()


def checks(page_name, language, text):
    """Give the test, as `code`, each block of that page and language that contains `text`."""
    found = [
        (page, block)
        for page, block in BLOCKS
        if (page.name, block.language) == (page_name, language) and text in block.code
    ]
    assert found, f"{page_name} has no {language} block that contains {text!r}"
    CHECKED.update(found)
    return pytest.mark.parametrize("code", [block.code for _, block in found], ids=lambda _: page_name)


@pytest.fixture
def sh(tmp_path):
    return lambda script: shell.run(script, tmp_path, os.environ | {"PATH": shell.path_with_tools()})


def create_namespace(client, name):
    return client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})


def command_and_output(code):
    command, _, output = code.removeprefix("$ ").partition("\n")
    return command, output


def without_times(output):
    """Return the words of each line of `output`, with a placeholder for each time of day and each age."""
    timeless = re.sub(r"\b(\d\d:\d\d:\d\d|(\d+[dhms])+)\b", "TIME", output)
    return [line.split() for line in timeless.splitlines()]


# Installing


def in_a_new_environment(script, tmp_path, *extras):
    """Run `script` in a clone, with an empty virtual environment active."""
    environment = installing.offline_environment(tmp_path / "packages", *extras)
    python, venv = shlex.quote(sys.executable), shlex.quote(str(tmp_path / "venv"))
    set_up = f"""
        {python} -m venv --without-pip {venv}
        source {venv}/bin/activate
        pip() {{ {python} -m pip --python {venv}/bin/python "$@" --no-compile; }}
    """
    return shell.run(f"{set_up}\n{script}", installing.clone(tmp_path / "clone"), environment)


@checks("README.md", "sh", "pip install .")
def test_the_readmes_commands_install_the_project_and_name_its_targets(code, tmp_path):
    # `make test` cannot run inside itself, so make only prints what each target would run.
    dry_make = f'make() {{ MAKEFLAGS= command make --dry-run -C {shlex.quote(str(pages.ROOT))} "$@"; }}'

    output = in_a_new_environment(f"{dry_make}\n{code}", tmp_path)

    assert "Successfully installed kube-informer" in output
    assert "/informer demo" in output and "/pytest " in output


@checks("testing.md", "sh", "[testing]")
def test_the_testing_extra_gives_pytest_the_fixtures(code, tmp_path):
    output = in_a_new_environment(
        f"{code}mkdir ../empty\ncd ../empty\npython -m pytest --fixtures", tmp_path, "testing"
    )

    assert "\nfake_cluster " in output and "\nreal_cluster " in output


@checks("testing.md", "sh", "setup-envtest")
def test_the_control_plane_is_found_where_setup_envtest_put_it(code, tmp_path, monkeypatch):
    """The suite has neither Go nor the network, so shell functions stand for `go` and `setup-envtest`."""
    (server := tmp_path / "kube-apiserver").touch(mode=0o755)
    stand_ins = f"go() {{ :; }}\nsetup-envtest() {{ echo {shlex.quote(str(tmp_path))}; }}\n"

    assets = shell.run(f"{stand_ins}{code}printenv KUBEBUILDER_ASSETS", tmp_path, os.environ)
    monkeypatch.setenv("KUBEBUILDER_ASSETS", assets.strip())

    assert programs.find("kube-apiserver") == server


# The command line


@checks("cli.md", "console", "$ informer watch")
def test_watch_prints_what_the_page_shows(code, fake_cluster, tmp_path):
    (command, shown), client, output = command_and_output(code), fake_cluster.client, tmp_path / "output"
    create_namespace(client, "shop")
    body = config_map("settings", "shop", labels={"app": "shop"})
    settings = client.create({**body, "data": {"colour": "red"}})

    with output.open("w") as file:
        process = subprocess.Popen([sys.executable, "-m", *shlex.split(command)], stdout=file)
    try:
        eventually(lambda: "ADDED" in output.read_text(), timeout=60)
        client.patch(
            settings, {"data": {"colour": "blue"}, "metadata": {"labels": {"example.com/tier": "web"}}}
        )
        eventually(lambda: "MODIFIED" in output.read_text())
        client.delete(settings)
        eventually(lambda: re.search("DELETED.*\n", output.read_text()))
    finally:
        process.kill()
        process.wait()

    assert without_times(output.read_text()) == without_times(shown)


def block_the_namespace(cluster, finalizer):
    """Leave the namespace "shop" in Terminating, with a Widget in it that `finalizer` holds."""
    schema = {"openAPIV3Schema": {"type": "object"}}
    cluster.install_crd(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": "widgets.example.com"},
            "spec": {
                "group": "example.com",
                "scope": "Namespaced",
                "names": {"plural": "widgets", "kind": "Widget"},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
    )
    shop = create_namespace(cluster.client, "shop")
    metadata = {"name": "cart", "namespace": "shop", "finalizers": [finalizer]}
    cluster.client.create({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata})
    cluster.client.delete(shop)
    cluster.settle()


@checks("cli.md", "console", "$ informer stuck")
def test_stuck_prints_what_the_page_shows(code, fake_cluster, sh):
    command, shown = command_and_output(code)
    block_the_namespace(fake_cluster, "example.com/cleanup")

    # The rows are ordered by age, and here the two ages are almost equal.
    assert sorted(without_times(sh(f"{command} 2>/dev/null"))) == sorted(without_times(shown))


@checks("cli.md", "console", "$ informer shards")
def test_shards_prints_what_the_page_shows(code, fake_cluster, sh):
    (command, shown), client = command_and_output(code), fake_cluster.client
    alive, dead = "sites-a_5f0c9d1e77b2", "sites-b_09aa41c3d6e8"
    holders = {"": "shards:3:key", "-shard-0": alive, "-shard-1": alive, "-shard-2": dead}
    holders |= {f"-member-{'a' * 16}": alive, f"-member-{'b' * 16}": dead}
    create_namespace(client, "operators")
    for suffix, holder in holders.items():
        renewed = datetime(2020, 1, 1) if holder == dead else datetime.now(UTC)
        spec = {"holderIdentity": holder, "leaseDurationSeconds": 3600, "renewTime": f"{renewed:%FT%T.%fZ}"}
        labels = {"kube-informer/shards": "sites"} if suffix else {}
        metadata = {"name": f"sites{suffix}", "namespace": "operators", "labels": labels}
        client.create(
            {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}
        )

    assert without_times(sh(command)) == without_times(shown)


@checks("finalizers.md", "sh", "kubectl get namespace")
def test_the_commands_find_what_blocks_a_namespace(code, fake_cluster, sh):
    block_the_namespace(fake_cluster, "example.com/bucket")

    assert ["shop", "Widget.example.com", "cart", "TIME", "example.com/bucket"] in without_times(sh(code))


@checks("finalizers.md", "sh", "--remove")
def test_the_command_frees_a_namespace_but_spares_a_recent_deletion(code, fake_cluster, sh):
    block_the_namespace(fake_cluster, "example.com/bucket")

    assert "Left out 1 object" in sh(code)
    assert fake_cluster.client.get("widgets", "cart", "shop").finalizers

    sh(f"{code.strip()} --older-than 0 --yes")
    fake_cluster.settle()
    assert "shop" not in [each.name for each in fake_cluster.client.list("namespaces")]


# YAML


@checks("recipes.md", "yaml", "kind: CustomResourceDefinition")
def test_a_real_server_accepts_the_crd(code, real_cluster):
    assert real_cluster.client.create(yaml.safe_load(code), dry_run=True).kind == "CustomResourceDefinition"


SERVER = """
from informer import InformerFactory, run
from informer._manager import health

def listen_and_tell(server, listen=health._Server.server_activate):
    listen(server)
    print(server.server_address[1], flush=True)

health._Server.server_activate = listen_and_tell
run(InformerFactory(), port=0, host="127.0.0.1")
"""


@checks("running.md", "yaml", "livenessProbe")
def test_a_real_server_accepts_the_probes_and_run_answers_them(code, real_cluster, namespace):
    probes = yaml.safe_load(code)
    metadata, spec = (
        {"name": "a", "namespace": namespace},
        {"containers": [{"name": "a", "image": "a", **probes}]},
    )
    real_cluster.client.create(
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, dry_run=True
    )

    def answers(path):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as reply:
                return reply.status == 200
        except urllib.error.HTTPError as refusal:
            refusal.close()
            return False

    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE) as process:
        try:
            port = int(process.stdout.readline())
            eventually(
                lambda: all(answers(probe["httpGet"]["path"]) for probe in probes.values()), timeout=60
            )
        finally:
            process.kill()


# Debugging


def run_program_under(heading, cluster):
    code = code_under("debugging.md", heading)
    environment = os.environ | {"KUBECONFIG": str(cluster.kubeconfig)}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )


@checks("debugging.md", "text", "is held")
def test_explain_prints_what_the_page_shows(code, fake_cluster):
    def words(text):
        return re.sub(r"(in|reconcile,) [\d.]+ s", r"\1 TIME", text).split()

    assert words(run_program_under("Debugging a controller", fake_cluster).stdout) == words(code)


def test_the_logging_filter_puts_the_key_into_the_programs_own_lines(fake_cluster):
    done = run_program_under("The key in your own log lines", fake_cluster)

    assert "[sites 'default'] queued by ('replay',)" in done.stderr.splitlines()


# The guard

# These blocks are pictures, so there is nothing to run.
DIAGRAMS = {("architecture.md", "API server --->"), ("concepts.md", "one term")}

# The blocks whose tests are in another file: the page, a text in the block, and that file.
CHECKED_ELSEWHERE = [("running.md", "alert:", "tests/manager/test_alerts.py")]


def test_every_block_of_the_manual_is_run_or_checked():
    def is_covered(page, block):
        is_diagram = any(page.name == name and text in block.code for name, text in DIAGRAMS)
        is_run = block.language == "python" or page == pages.TUTORIAL
        is_run |= any(
            page.name == name and text in block.code and f"docs/{name}" in pages.read(pages.ROOT / file)
            for name, text, file in CHECKED_ELSEWHERE
        )
        return is_run or (page, block) in CHECKED or (block.language == "text" and is_diagram)

    unchecked = [f"{page.name}: {block.heading}" for page, block in BLOCKS if not is_covered(page, block)]
    assert unchecked == [], "make the block a whole `python` program, or add a test for it to this file"


@pytest.mark.parametrize("page", [pages.README, *pages.MANUAL], ids=lambda page: page.name)
def test_no_block_is_fenced_in_a_way_that_the_tests_overlook(page):
    assert re.findall(r"^[ >]*(?:```|~~~).*", pages.prose(page), re.MULTILINE) == []
