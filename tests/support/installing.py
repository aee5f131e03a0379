"""Installing this project into a fresh virtual environment, as a user does, but with no network."""

import configparser
import os
import shutil
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def clone(folder):
    """Copy what a wheel is built from to `folder`. pip writes into the folder that it builds."""
    shutil.copytree(ROOT / "informer", folder / "informer", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def offline_environment(folder, *extras):
    """Return environment variables under which pip installs the project without downloading anything.

    The packages that setup.cfg declares for these extras are linked into `folder`, which is put on
    PYTHONPATH. So pip finds them installed, and a package that is not declared cannot be imported.
    """
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lists = [setup["options"]["install_requires"], *(setup["options.extras_require"][x] for x in extras)]
    folder.mkdir()
    for name in _with_dependencies(["setuptools", *filter(None, "\n".join(lists).splitlines())]):
        package = distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():  # Several packages can share a namespace package.
                (folder / top).symlink_to(package.locate_file(top))
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PIP_"))
    }
    return inherited | {
        "PYTHONPATH": str(folder),
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this variable inverted: 0 turns the isolation off.
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }


def _with_dependencies(lines):
    """Return the names of the packages that the requirements in `lines` need on this machine."""
    found, pending = set(), [(line, "") for line in lines]
    while pending:
        line, extra_of_parent = pending.pop()
        requirement = Requirement(line)
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra_of_parent}):
            name = canonicalize_name(requirement.name)
            for extra in ("", *requirement.extras):
                if (name, extra) not in found:
                    found.add((name, extra))
                    pending += [(each, extra) for each in distribution(name).requires or ()]
    return {name for name, _ in found}
