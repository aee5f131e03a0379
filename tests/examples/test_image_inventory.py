from informer.testing import FakeCluster
from tests.examples.programs import Program
from tests.support.fleets import write_kubeconfig
from tests.support.proxy import FaultProxy


def start_pod(cluster, name, *images, phase="Running"):
    containers = [{"name": f"c{number}", "image": image} for number, image in enumerate(images)]
    pod = cluster.client.create(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"containers": containers}}
    )
    cluster.client.patch(pod, {"status": {"phase": phase}}, subresource="status")


def test_the_inventory_counts_images_in_every_context_and_names_the_cluster_that_is_down(tmp_path):
    with FakeCluster() as europe, FakeCluster() as asia, FaultProxy(asia) as down:
        start_pod(europe, "web", "web:2", "proxy:1")
        start_pod(europe, "other", "web:2")
        start_pod(europe, "done", "job:1", phase="Succeeded")
        start_pod(asia, "web", "web:1", "proxy:1")
        down.refuse()
        path = write_kubeconfig(tmp_path / "config", africa=down.url, europe=europe.url, asia=asia.url)

        with Program("image_inventory.py", kubeconfig=path, log=tmp_path / "log") as program:
            assert program.process.wait(90) == 1
            lines = program.output.splitlines()

    assert [line for line in lines if "africa" not in line] == [
        "proxy:1: 1 in europe, 1 in asia",
        "web:1: 1 in asia",
        "web:2: 2 in europe",
    ]
    assert any(line.startswith("africa could not be read: ") for line in lines)
