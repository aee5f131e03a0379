import signal

from tests.examples.programs import Program
from tests.support.objects import config_map


def test_labelled_config_maps_are_stamped_until_ctrl_c(real_cluster, namespace, tmp_path):
    client = real_cluster.client
    other = client.create(config_map("other", namespace))
    obj = client.create(config_map("settings", namespace, labels={"checksum": "yes"}))

    def checksum():
        return client.get("configmaps", obj.name, namespace).annotations.get("example.com/checksum")

    with Program(
        "async_checksums.py", namespace, kubeconfig=real_cluster.kubeconfig, log=tmp_path / "log"
    ) as program:
        first = program.wait_for(checksum)
        client.patch(obj, {"data": {"n": "1"}})
        program.wait_for(lambda: checksum() != first)
        program.wait_for(f"{obj.key} has checksum {checksum()}")
        assert program.terminate(signal.SIGINT) == 0

    assert client.get("configmaps", "other", namespace) == other
    assert "Traceback" not in program.output
