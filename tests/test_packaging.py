"""The distribution: what it declares, what goes into the wheel, and what a plain install can do."""

import ast
import configparser
import re
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import informer
from tests.docs import pages
from tests.support import installing

ROOT = Path(__file__).parents[1]
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")

# Where a module's name is not its distribution's, and it may not be installed.
DISTRIBUTIONS = {
    "opentelemetry": "opentelemetry-api",
    "rattler": "py-rattler",
    "prometheus_client": "prometheus-client",
}
# `make fuzz` and `make bench` install these apart, on first use.
INSTALLED_APART = {"atheris", "cloudcoil", "kopf", "lightkube", "matplotlib"}


def sources(folder):
    files = (ROOT / folder).rglob("*.py")
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(ROOT).parts)]


def declared(*extras):
    lists = [
        SETUP["options"]["install_requires"],
        *(SETUP["options.extras_require"][each] for each in extras),
    ]
    return {name.lower() for name in re.findall(r"^[\w-]+", "\n".join(lists), re.MULTILINE)}


def imported(files):
    modules = set()
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    ours = {"informer", "tests", "benchmarks", *(file.stem for file in sources("examples"))}
    installed = packages_distributions()
    return {
        DISTRIBUTIONS.get(module) or installed.get(module, [module])[0].lower().replace("_", "-")
        for module in modules - ours - sys.stdlib_module_names
    }


def test_the_library_imports_only_what_it_declares():
    testing, metrics = sources("informer/testing"), [ROOT / "informer/_manager/metrics.py"]
    tracing = [ROOT / "informer/_runtime/tracing.py"]

    assert imported(set(sources("informer")) - {*testing, *metrics, *tracing}) - declared() == set()
    assert imported(tracing) - declared("tracing") == set()
    assert imported(metrics) - declared("metrics") == set()
    assert imported(testing) - declared("testing") == set()


@pytest.mark.parametrize("folder", ["tests", "benchmarks", "examples"])
def test_the_dev_extra_has_what_the_rest_imports(folder):
    assert imported(sources(folder)) - declared("dev") - INSTALLED_APART == set()


def test_every_file_of_the_library_goes_into_the_wheel():
    files = [path for path in (ROOT / "informer").rglob("*") if path.is_file() and path.suffix != ".pyc"]

    assert [file for file in files if not file.with_name("__init__.py").exists()] == []
    data = [file.name for file in files if file.suffix != ".py" and not file.name.startswith(".")]
    assert data == SETUP["options.package_data"]["informer"].split() == ["py.typed"]


def test_the_wheel_runs_the_demo_and_the_readmes_example_with_no_extra(fake_cluster, tmp_path):
    environment = installing.offline_environment(tmp_path / "packages")
    clone, scripts = installing.clone(tmp_path / "clone"), tmp_path / "venv/bin"

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = sys.executable, "-m", "pip", "--python", scripts / "python"
    run(*pip, "wheel", "--no-deps", clone)
    shutil.rmtree(clone)
    run(*pip, "install", "--no-compile", f"kube_informer-{informer.__version__}-py3-none-any.whl")
    (tmp_path / "example.py").write_text(pages.blocks(pages.README)[0], encoding="utf-8")
    spec = {"nodeName": "north", "containers": [{"name": "app", "image": "app"}]}
    fake_cluster.client.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec})

    assert run(scripts / "python", "-c", "import informer; print(informer.__file__)").startswith(
        str(tmp_path)
    )
    announced = run(scripts / "python", ROOT / "tests/docs/script_runner.py", "example.py")
    assert announced == "added default/web on north\n"
    assert "got every object" in run(scripts / "informer", "demo")
    assert "reconciled" in run(scripts / "informer", "demo", "--shards")
    assert (
        run(scripts / "python", "-c", "import importlib.util as u; print(u.find_spec('pytest'))") == "None\n"
    )


def test_the_changelog_has_this_version():
    assert f"\n## {informer.__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_importing_every_public_name_leaves_the_kubernetes_package_unloaded():
    code = "import sys; from informer import *; print('kubernetes' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_no_two_classes_share_a_name():
    trees = [ast.parse(file.read_bytes()) for file in sources("informer")]
    names = [
        node.name.lstrip("_") for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    ]

    assert sorted({name for name in names if names.count(name) > 1}) == []
