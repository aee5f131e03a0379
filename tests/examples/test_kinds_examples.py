"""The examples about kinds that come and go, each as a process of its own on the real server."""

import contextlib
import subprocess
import sys
from pathlib import Path

from tests.support.kinds import filled, own_label, uninstall
from tests.support.objects import Widgets, config_map
from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextlib.contextmanager
def running(tmp_path, script, *arguments):
    """Gives a function that waits for a line of output. The example must end well on SIGTERM."""
    output = tmp_path / "output"
    with output.open("w") as file:
        process = subprocess.Popen([sys.executable, EXAMPLES / script, *arguments], stdout=file)

    def wait_for(line):
        eventually(lambda: line in output.read_text().splitlines() or process.poll() is not None, timeout=60)
        lines = output.read_text().splitlines()
        assert line in lines
        return lines

    try:
        yield wait_for
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()


def test_each_labelled_crd_has_a_controller_until_it_is_uninstalled(real_cluster, tmp_path):
    label = own_label()
    with running(tmp_path, "controller_per_crd.py", "=".join(*label.items())) as wait_for:
        widgets = filled(real_cluster.client, "a", labels=label)
        wait_for(f"{widgets.name}: audited default/a")
        assert real_cluster.client.get(widgets.name, "a").annotations == {
            "example.com/audited-generation": "1"
        }

        uninstall(real_cluster.client, widgets)

        assert wait_for(f"{widgets.name}: stopped")[-2] == f"{widgets.name}: forgot default/a"


def test_the_index_over_everything_grows_and_shrinks(real_cluster, namespace, tmp_path):
    client, labels = real_cluster.client, {"app.kubernetes.io/part-of": namespace}
    settings = client.create(config_map("settings", namespace, labels=labels))
    with running(tmp_path, "index_everything.py") as wait_for:
        widgets = Widgets().install(client)
        client.create(widgets.body("a", namespace, labels=labels))
        wait_for(f"{namespace}: ConfigMap {namespace}/settings, Widget {namespace}/a")

        client.delete(settings)
        wait_for(f"{namespace}: Widget {namespace}/a")
        uninstall(client, widgets)

        assert wait_for(f"{namespace}: nothing left")
