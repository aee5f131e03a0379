from tests.examples.programs import Program


def test_only_the_leader_announces_and_its_successor_starts_with_a_replay(real_cluster, namespace, tmp_path):
    client, options = real_cluster.client, {"kubeconfig": real_cluster.kubeconfig}

    def create_pod(name):
        metadata, spec = {"name": name, "namespace": namespace}, {"containers": [{"name": "a", "image": "a"}]}
        return client.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})

    pod = create_pod("web")
    with Program("announce.py", namespace, log=tmp_path / "first", **options) as first:
        first.wait_for(f"added {pod.key}\nup to date")
        with Program("announce.py", namespace, log=tmp_path / "second", **options) as second:
            client.patch(pod, {"status": {"phase": "Running"}}, subresource="status")
            first.wait_for(f"{pod.key} is now Running")
            assert first.terminate() == 0

            second.wait_for(f"added {pod.key}\nup to date")
            client.delete(pod)
            second.wait_for(f"deleted {pod.key}")
            assert second.terminate() == 0

    assert "is now" not in second.output
    assert "Traceback" not in first.output + second.output
