"""Running the manual's shell commands."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from informer.testing._control_plane import programs


def path_with_tools():
    """Return a PATH that starts with this Python's commands and the control plane's kubectl."""
    folders = [Path(sys.executable).parent, programs.find("kubectl").parent, os.environ["PATH"]]
    return os.pathsep.join(map(str, folders))


def run(script, folder, environment):
    """Run `script` in bash and return its output. The test fails at the first command that fails."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as log:
        shell = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", f"trap 'echo \"failed: $BASH_COMMAND\"' ERR\n{script}"],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            shell.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):  # End what the script has left in the background.
                os.killpg(shell.pid, signal.SIGKILL)
            log.seek(0)
            print(output := log.read())  # pytest shows this if the test fails or times out.
    assert shell.returncode == 0
    return output
