from concurrent.futures import ThreadPoolExecutor

import pytest

from informer._model.errors import ConfigError
from informer.testing._control_plane import programs

# Stands in for py-rattler, so that nothing is downloaded.
RATTLER = """
import os, pathlib, time

class Gateway:
    def __init__(self, cache_dir): pass

class VirtualPackage:
    detect = list

async def solve(channels, specs, **options):
    return specs

async def install(records, prefix, **options):
    (prefix / "bin").mkdir(parents=True)
    with open(pathlib.Path(__file__).with_name("installs"), "a") as installs:
        installs.write("x")
    if "INTERRUPT" in os.environ:
        (prefix / "bin" / "etcd").write_text("half")
        raise OSError("the line went dead")
    time.sleep(0.3)
    (prefix / "bin" / "etcd").write_text("whole")
"""


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    (tmp_path / "rattler.py").write_text(RATTLER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
    pretend(monkeypatch, "Linux", "x86_64")


def pretend(monkeypatch, system, machine):
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)


def put(folder, *names):
    folder.mkdir()
    for name in names:
        (folder / name).touch(mode=0o755)
    return folder


def test_kubebuilder_assets_come_before_path(monkeypatch, tmp_path):
    path = put(tmp_path / "path", "kube-apiserver", "kube-controller-manager")
    assets = put(tmp_path / "assets", "kube-apiserver")
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(assets))

    assert programs.find("kube-apiserver").parent == assets
    assert programs.find("kube-controller-manager").parent == path


def test_assets_with_no_api_server_are_an_error_not_a_reason_to_use_another(monkeypatch, tmp_path):
    put(tmp_path / "path", "kube-apiserver")
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path / "typo"))

    with pytest.raises(ConfigError, match=r"KUBEBUILDER_ASSETS.*typo"):
        programs.find("kube-apiserver")


def test_the_kubectl_beside_the_api_server_wins(monkeypatch, tmp_path):
    first, second = put(tmp_path / "first", "kubectl"), put(tmp_path / "second", "kubectl", "kube-apiserver")
    monkeypatch.setenv("PATH", f"{first}:{second}")

    assert programs.find("kubectl").parent == second


def test_workers_that_start_together_install_once(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        found = set(pool.map(programs.find, ["etcd"] * 3))

    assert [path.read_text() for path in found] == ["whole"]
    assert found.pop().is_relative_to(tmp_path / "cache")
    assert (tmp_path / "installs").read_text() == "x"


def test_an_interrupted_install_is_reported_and_then_done_afresh(monkeypatch):
    monkeypatch.setenv("INTERRUPT", "1")
    with pytest.raises(ConfigError, match=r"(?s)the line went dead.*KUBEBUILDER_ASSETS"):
        programs.find("etcd")
    monkeypatch.delenv("INTERRUPT")

    assert programs.find("etcd").read_text() == "whole"


@pytest.mark.parametrize("platform", [("Darwin", "arm64"), ("Darwin", "x86_64"), ("Linux", "aarch64")])
def test_a_platform_with_no_build_is_told_so_and_how_to_use_setup_envtest(monkeypatch, tmp_path, platform):
    pretend(monkeypatch, *platform)

    with pytest.raises(
        ConfigError, match=r"only for Linux on x86-64.*KUBEBUILDER_ASSETS=.*setup-envtest"
    ) as caught:
        programs.find("etcd")

    assert "network" not in str(caught.value) and not (tmp_path / "installs").exists()


def test_a_missing_controller_manager_is_not_blamed_on_the_assets(monkeypatch, tmp_path):
    pretend(monkeypatch, "Darwin", "arm64")
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(put(tmp_path / "envtest", "etcd", "kube-apiserver")))

    with pytest.raises(ConfigError, match="controller_manager=False"):
        programs.find("kube-controller-manager")
