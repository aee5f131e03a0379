"""A key that is not in a file of the user's is not left in TMPDIR."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from informer import Client
from tests.support.login_fixtures import read
from tests.support.scripted import inline_certificate

KILLED = """
import os, sys
from informer import Client
client = Client.from_kubeconfig(sys.argv[1])
client.get("configmaps", "ok")
os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("ended_by", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("origin", ["inline", "plugin"])
def test_a_killed_process_leaves_no_key(serve, kubeconfig, ca, plugin, temporary, origin, ended_by):
    server, leaf = serve(ca=ca, client_ca=ca), ca.issue_cert("ann")
    plugin.issue(leaf)
    path = kubeconfig(server.url, plugin.user if origin == "plugin" else inline_certificate(leaf), ca=ca)

    ended = subprocess.run([sys.executable, "-c", KILLED, path, str(int(ended_by))])

    assert (ended.returncode, server.calls[0].certified_as) == (-ended_by, "ann")
    assert not os.listdir(temporary)


def test_the_key_is_written_for_api_client_and_survives_the_cleaning_of_temporary_files(
    serve, kubeconfig, ca, temporary
):
    server, leaf = serve(ca=ca, client_ca=ca), ca.issue_cert("ann")
    client = Client.from_kubeconfig(kubeconfig(server.url, inline_certificate(leaf), ca=ca))
    configuration = client.api_client.configuration
    assert Path(configuration.key_file).read_bytes() == leaf.private_key_pem.bytes()
    for file in temporary.iterdir():
        file.unlink()

    read(client)
    configuration.auth_settings()

    assert server.calls[0].certified_as == "ann"
    assert Path(configuration.key_file).read_bytes() == leaf.private_key_pem.bytes()
