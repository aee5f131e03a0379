"""What a user's type checker makes of the installed library."""

import re
import subprocess
import sys

PROGRAM = """
from dataclasses import dataclass

import msgspec

from informer import Controller, Object
from informer.typing import Body, FieldPath, Handler, IndexBy, ResourceLike, Selector, Timeout, Transform

@dataclass
class Status:
    size: int

class Page(msgspec.Struct):
    kind: str

def use(controller: Controller, obj: Object, body: Body, resource: ResourceLike, by: IndexBy) -> list[Object]:
    controller.set_status(obj, Status(1))
    controller.client.delete(body, propagation="Orphan")
    controller.client.delete(body, propagation="orphan")  # wrong
    controller.record(obj, "Why", "what", type="Error")  # wrong
    controller.ensure("name", obj)  # wrong
    return controller.prune(obj, keep=[controller.ensure(Page("a"), obj), {}], resource=resource)
"""


def test_mypy_sees_the_library_from_another_folder_and_checks_its_fixed_words(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir=/dev/null", "program.py"]

    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    wrong = [str(number) for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    assert re.findall(r"^program\.py:(\d+): error", output, re.MULTILINE) == wrong, output
