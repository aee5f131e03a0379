"""Every ```python block of the README and the manual runs, each in a process and a cluster of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.docs import pages
from tests.support.waiting import eventually

BLOCKS = {
    f"{page.stem}-{number}": code
    for page in (pages.README, *pages.MANUAL)
    if page != pages.TUTORIAL  # Its blocks build on each other, so test_tutorial.py runs them.
    for number, code in enumerate(pages.blocks(page), 1)
}
# The kinds that the programs of a page expect the cluster to serve already.
CRDS = {
    "recipes": yaml.safe_load(pages.blocks(pages.ROOT / "docs/recipes.md", "yaml")[0]),
    "migrating": pages.ROOT / "tests/fixtures/kopf/crd.yaml",
}


def environment(cluster):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return {**inherited, "KUBECONFIG": str(cluster.kubeconfig), "PYTHONUNBUFFERED": "1"}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_block_runs(name, fake_cluster, tmp_path):
    if crd := CRDS.get(name.rpartition("-")[0]):
        fake_cluster.install_crd(crd)
    is_test = re.search(r"^(async )?def test_", BLOCKS[name], re.MULTILINE)
    script = tmp_path / ("test_block.py" if is_test else "block.py")
    script.write_text(BLOCKS[name], encoding="utf-8")
    runner = ["-m", "pytest", "-q"] if is_test else [Path(__file__).with_name("script_runner.py")]

    done = subprocess.run(
        [sys.executable, *runner, script],
        cwd=tmp_path,
        env=environment(fake_cluster),
        capture_output=True,
        text=True,
        timeout=150,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    # What a handler or a reconcile raises is only logged.
    assert "Traceback" not in done.stderr, done.stderr


def test_the_readme_example_announces_a_pod_while_it_holds_the_lease(cluster, tmp_path):
    client, output = cluster.client, tmp_path / "output"
    spec = {"nodeName": "north", "containers": [{"name": "app", "image": "app"}]}
    pod = client.create(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "readme-"}, "spec": spec}
    )

    with output.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-c", BLOCKS["README-1"]], cwd=tmp_path, env=environment(cluster), stdout=file
        )
    try:
        eventually(lambda: f"added {pod.key} on north\n" in output.read_text(), timeout=60)
        client.delete(pod, grace_period=0)
        eventually(lambda: f"deleted {pod.key}\n" in output.read_text())
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()

    lease = client.get("leases", "announcer")
    client.delete(lease)
    assert lease.at("spec.acquireTime")
