"""Running an example as a process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


class Program:
    """Its output goes to the file `log`. Leaving its `with` kills it, if it still runs."""

    def __init__(self, script, *args, kubeconfig, log):
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, EXAMPLES / script, *args],
                env={**os.environ, "KUBECONFIG": str(kubeconfig)},
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()
        print(self._log.name, self.output, sep="\n")  # shown if the test fails

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, condition):
        """`condition` is a function, or a text to appear in the output."""

        def met():
            assert self.process.poll() is None, self.output
            return condition() if callable(condition) else condition in self.output

        return eventually(met, timeout=90)

    def terminate(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)
