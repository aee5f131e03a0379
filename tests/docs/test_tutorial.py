"""Follows docs/tutorial.md in an empty folder: it writes the page's files and runs its commands."""

import contextlib
import re
import shlex

import pytest

import informer
from informer import Controller, InformerFactory, NotFound
from tests.docs import pages, shell
from tests.support import installing


class Rollouts(Controller):
    """Reports each Deployment as rolled out. The test's control plane runs no Pods."""

    def reconcile(self, key, web):
        if web is not None:
            names = ("replicas", "updatedReplicas", "readyReplicas", "availableReplicas")
            counts = dict.fromkeys(names, web.at("spec.replicas"))
            with contextlib.suppress(NotFound):
                self.set_status(web, {"observedGeneration": web.generation, **counts})


def as_commands(block):
    """Return the shell commands that do what the page tells its reader to do with `block`."""
    if block.language == "sh":
        return block.code
    if block.language == "text":
        assert block.lead == "The last command prints:"
        return ""
    verb, name = re.fullmatch(r"(Create|Replace) `(\S+)`:", block.lead).groups()
    return f"test {'!' if verb == 'Create' else ''} -e {name}\nprintf %s {shlex.quote(block.code)} > {name}\n"


@pytest.mark.timeout(600)
def test_the_tutorial_leads_from_an_empty_folder_to_a_running_operator(own_cluster, tmp_path):
    cluster, blocks = own_cluster(), list(pages.every_block(pages.TUTORIAL))
    last_step = [block for block in blocks if block.heading == blocks[-1].heading]
    script = "".join(
        [
            # pip finds pytest installed already, so it does not put the command into the new environment.
            'pytest() { python -P -m pytest "$@"; }\n',
            *map(as_commands, blocks[: -len(last_step)]),
            f"export KUBECONFIG={shlex.quote(str(cluster.kubeconfig))}\n",
            *map(as_commands, last_step),
        ]
    ).replace("/path/to/kube-informer", str(installing.clone(tmp_path / "clone")))
    environment = installing.offline_environment(tmp_path / "packages", "testing")
    (folder := tmp_path / "empty").mkdir()

    with InformerFactory(cluster.client) as factory, Rollouts(factory.informer("deployments"), name="pods"):
        output = shell.run(script, folder, environment | {"PATH": shell.path_with_tools()})

    assert [shown for shown in pages.blocks(pages.TUTORIAL, "text") if shown not in output] == []
    assert "Traceback" not in output  # What a reconcile raises is only logged.
    assert cluster.client.get("services", "hello").owner_references[0]["kind"] == "Site"


def test_the_tutorial_names_the_wheel_of_this_version():
    assert f"/kube_informer-{informer.__version__}-py3-none-any.whl" in pages.read(pages.TUTORIAL)
