"""Scraping a program's metrics, and asking a real Prometheus which alerts those metrics would fire.

conda-forge's package has no promtool, so `firing` does the work of `promtool test rules` with the server:

1. Prometheus loads the rules file, and refuses to start if a rule or a template is wrong.
2. The scrapes are sent to it by remote write, stamped a minute apart.
3. Prometheus evaluates each rule's expression for each minute.
4. An alert fires once the same series has been in the result for the whole of the rule's `for`.
"""

import contextlib
import json
import math
import os
import struct
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import prometheus_client
from prometheus_client.parser import text_string_to_metric_families

from informer import monitoring
from informer.testing._control_plane import installer
from informer.testing._control_plane.programs import Ports, Supervisor
from informer.testing._plugin import skip_or_fail

_VERSION = "2.34.0"


def scrape(*parts):
    """The samples that Prometheus would read, through the text format."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(monitoring.collector(*parts))
    text = prometheus_client.generate_latest(registry).decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def values(samples, metric, *by, **matching):
    """The values of a metric's series that have the labels `matching`, keyed by the labels named in `by`."""
    found = [
        ("/".join(each.labels.get(name, "") for name in by), each.value)
        for each in samples
        if each.name == metric and matching.items() <= each.labels.items()
    ]
    assert len(dict(found)) == len(found), f"{by} does not tell these series apart: {found}"
    return dict(found)


def install():
    """Install Prometheus from conda-forge, unless that has been done, and return the program's path."""
    prefix = Path(os.environ["XDG_CACHE_HOME"], "kube-informer", "prometheus", _VERSION)
    if not (prefix / installer.COMPLETE).exists():
        command = [sys.executable, "-P", installer.__file__, prefix, f"prometheus=={_VERSION}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900)
        if not (prefix / installer.COMPLETE).exists():
            message = f"Prometheus could not be installed from conda-forge: {done.stderr[-1000:]}"
            skip_or_fail(RuntimeError(message))
    return prefix / "bin" / "prometheus"


def firing(program, rules, scrapes):
    """For each alert in the YAML text `rules` that fires, the indexes of the `scrapes` at which it does.

    The scrapes are a minute apart. Prometheus takes up to an hour of them at once.
    """
    start, found = int(time.time()) - 60 * len(scrapes), defaultdict(set)
    with _running(program, rules) as url:
        _fetch(f"{url}/api/v1/write", _write_request(scrapes, start))
        for group in json.loads(_fetch(f"{url}/api/v1/rules"))["data"]["groups"]:
            for rule in group["rules"]:
                query = {"query": rule["query"], "start": start, "end": start + 60 * (len(scrapes) - 1)}
                reply = json.loads(_fetch(f"{url}/api/v1/query_range?{urlencode(query)}&step=60"))
                pending = math.ceil(rule["duration"] / 60)
                for series in reply["data"]["result"]:
                    active = {(at - start) // 60 for at, _ in series["values"]}
                    found[rule["name"]] |= {at for at in active if active.issuperset(range(at - pending, at))}
    return {alert: sorted(minutes) for alert, minutes in found.items() if minutes}


@contextlib.contextmanager
def _running(program, rules):
    with contextlib.closing(Ports()) as ports, contextlib.closing(Supervisor()) as supervisor:
        folder, address = supervisor.folder, f"127.0.0.1:{ports.take()}"
        (folder / "rules.yaml").write_text(rules)
        (folder / "config.yaml").write_text("rule_files: [rules.yaml]")
        arguments = [
            f"--config.file={folder}/config.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
            "--web.enable-remote-write-receiver",
        ]

        def is_ready():
            with contextlib.suppress(OSError):
                return _fetch(f"http://{address}/-/ready")

        supervisor.spawn(program, arguments).wait_until(is_ready)
        yield f"http://{address}"


def _fetch(url, body=None):
    with urlopen(url, body, timeout=60) as reply:
        return reply.read()


def _write_request(scrapes, start):
    """The body of a remote write: a protobuf WriteRequest, as one uncompressed block of Snappy."""
    series = defaultdict(bytes)
    for minute, samples in enumerate(scrapes):
        for sample in samples:
            labels = sorted({"__name__": sample.name, **sample.labels}.items())
            name = b"".join(
                _field(1, _field(1, key.encode()) + _field(2, text.encode())) for key, text in labels
            )
            value, stamp = struct.pack("<d", sample.value), _varint((start + 60 * minute) * 1000)
            series[name] += _field(2, b"\x09" + value + b"\x10" + stamp)
    message = b"".join(_field(1, name + samples) for name, samples in series.items())
    return _varint(len(message)) + b"\xfc" + struct.pack("<I", len(message) - 1) + message


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
