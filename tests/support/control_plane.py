"""What this project's tests and benchmarks do with a ControlPlane beyond its public methods."""

import secrets
import shutil
import signal

from informer.testing._control_plane import programs
from informer.testing._control_plane.components import start_controllers


def admin_token(cluster):
    return cluster._running.apiserver.token


def ca_path(cluster):
    return cluster._running.apiserver.ca_file


def spawn_program(cluster, name, args):
    """Run one more of the control plane's programs. It ends with the cluster at the latest."""
    return cluster._running.supervisor.spawn(programs.find(name), args)


def restart_with(cluster, apiserver_args):
    """Restart the API server with other flags. The objects stay."""
    apiserver = cluster._running.apiserver
    apiserver._flags = [*apiserver._default_flags(apiserver_args), *apiserver_args]
    cluster.restart(kill=True)


def snapshot_etcd(cluster):
    """Copy etcd's data for restore_etcd(), without disturbing any connection. Return the copy's path."""
    etcd = cluster._running.etcd
    copy = cluster._running.supervisor.folder / f"snapshot-{secrets.token_hex(4)}"
    # The files of a paused etcd are what a crash would leave, and etcd recovers from a crash.
    etcd._process.send_signal(signal.SIGSTOP)
    try:
        shutil.copytree(etcd._data, copy, ignore=shutil.ignore_patterns("*.tmp"))
    finally:
        etcd._process.send_signal(signal.SIGCONT)
    return copy


def restore_etcd(cluster, snapshot):
    """Go back to a snapshot, resourceVersions included, as after a restore from a backup."""
    running = cluster._running
    running.apiserver.stop(kill=True)
    if running.controllers:
        running.controllers.stop(kill=True)  # Their caches hold writes that the restore undoes.
    running.etcd._process.stop(kill=True)
    shutil.rmtree(running.etcd._data)
    shutil.copytree(snapshot, running.etcd._data)
    running.etcd._start()
    running.apiserver.start()
    if running.controllers:
        program = programs.find("kube-controller-manager")
        running.controllers = start_controllers(program, running.supervisor, running.apiserver)
