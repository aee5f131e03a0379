"""Running a program of the manual inside the test's process, so that a test can stop it and start it anew."""

import contextlib
import types
from unittest import mock

from informer import Controller
from tests.docs import pages


def code_under(page, heading):
    blocks = pages.every_block(pages.ROOT / "docs" / page)
    [code] = [block.code for block in blocks if (block.heading, block.language) == (heading, "python")]
    return code


@contextlib.contextmanager
def running(code, **replacements):
    """Start the parts that the program `code` passes to run(), and stop them on exit.

    `replacements` take the place of the program's global names. Yields the program's controllers, and a
    function `settle` that waits until they are all idle.
    """
    names, parts = {}, []
    with mock.patch("informer.run", lambda *given: parts.extend(given)):
        exec(code, names)
    assert replacements.keys() <= names.keys()
    names.update(replacements)
    controllers = [part for part in parts if isinstance(part, Controller)]

    def settle():
        # The last controller's writes can wake the earlier ones, so those are waited for again.
        for controller in (*controllers, *controllers[:-1]):
            controller.wait_idle()

    with contextlib.ExitStack() as stack:
        for part in parts:
            stack.enter_context(part)
        yield types.SimpleNamespace(controllers=controllers, settle=settle)
