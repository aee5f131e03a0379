"""Fuzz each parser, guided by coverage. A failing input is kept, and its file is named in the output."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_TARGETS = ("selectors", "paths", "framing", "splitter")


def fuzz(name, seconds):
    import atheris

    with atheris.instrument_imports(include=["informer"]):
        from tests.fuzz import targets
    atheris.enabled_hooks.add("RegEx")
    target, folder = getattr(targets, name), Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
    for number, seed in enumerate(targets.SEEDS[target]):
        (folder / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={seconds}", "-timeout=10", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([name, str(folder), f"-artifact_prefix={folder}/", *flags], target)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=int, default=30, help="for each parser")
    parser.add_argument("--inside", choices=_TARGETS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.seconds < 1:
        parser.error("--seconds is at least 1")
    if args.inside:
        return fuzz(args.inside, args.seconds)
    folder, failed = tempfile.mkdtemp(prefix="fuzz-"), []
    packages = os.path.join(folder, "packages")
    if importlib.util.find_spec("atheris") is None:  # it has wheels for few platforms, so it is no dependency
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--target", packages, "atheris"], check=True
        )
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), packages]))
    for name in _TARGETS:  # a process for each, because libFuzzer never returns
        print(f"== {name}", flush=True)
        command = [sys.executable, "-m", "tests.fuzz", f"--seconds={args.seconds}", f"--inside={name}"]
        if subprocess.run(
            command, env={**os.environ, "PYTHONPATH": search_path, "TMPDIR": folder}
        ).returncode:
            failed.append(name)
    if failed:
        return f"FAILED: {', '.join(failed)}. The inputs are in {folder}"
    shutil.rmtree(folder)
    return print("passed")


sys.exit(main())
