"""`informer watch`: print what happens to the objects of one kind."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from informer._cache.reflector_state import State
from informer._cli import terminal
from informer._cli.arguments import Options
from informer._cli.connection import connect, namespace_of
from informer._cli.delta_format import as_json, as_text
from informer._client.client import Client
from informer._informers.factory import InformerFactory
from informer._informers.informer import Informer
from informer._model.delta import Delta
from informer._model.errors import ApiError, Forbidden, NotFound, StreamClosed, SyncError
from informer._model.resource import Resource, ResourceName
from informer._runtime.retry import is_transient
from informer._transport.channel import BlockingChannel, run_inline

_TICK = 0.1
_LONG_SYNC = 0.5
_LASTING_FAULT = 2.0


def run(options: Options) -> int:
    spelling, client = ResourceName.of(options.resource), connect(options)
    namespaced = _resolve(client, spelling).namespaced
    # The library's warnings are for a log. _FaultTeller says the same to a person, and knows when to give up.
    with terminal.library_log(logging.ERROR), InformerFactory(client) as factory:
        informer = factory.informer(
            options.resource,
            namespace=namespace_of(options, client) if namespaced else None,
            label_selector=options.selector or None,
            field_selector=options.field_selector or None,
        )
        faults = _FaultTeller(informer)
        _wait_for_sync(informer, faults)
        _print_deltas(informer, faults, as_json if options.output else as_text)
    return 0


def _resolve(client: Client, spelling: ResourceName) -> Resource:
    with suppress(ApiError):  # that is tried again below, but a server that does not answer gets one try
        client._rest.discovery.refresh()
    return run_inline(client._rest.call(BlockingChannel).resolve(spelling))


def _wait_for_sync(informer: Informer, faults: _FaultTeller) -> None:
    began = time.monotonic()
    with terminal.StatusLine() as progress:
        while not informer.synced:
            faults.check()
            if time.monotonic() - began > _LONG_SYNC:
                received = sum(each.received for each in informer._cache.statuses())
                progress.show(f"Listing {informer.resource}: {received:,} so far")
            with suppress(SyncError):
                informer.wait_for_sync(_TICK)
    if sys.stderr.isatty():
        terminal.tell(f"Watching {informer._cache.scope.describe()}: {len(informer):,} now. Ctrl-C ends it.")


def _print_deltas(informer: Informer, faults: _FaultTeller, render: Callable[[Delta], str]) -> None:
    with informer.deltas() as deltas:
        while True:
            try:
                delta = deltas.get(_TICK)
            except StreamClosed:
                raise
            except SyncError:
                sys.stdout.flush()
                terminal.check_reader()
                faults.check()
            else:
                print(render(delta), flush=not deltas.backlog)


class _FaultTeller:
    """Ends a watch that cannot begin. Once it has begun, faults are reported and waited out."""

    def __init__(self, informer: Informer) -> None:
        self._informer = informer
        self._failing_since: float | None = None
        self._reported: State | None = None

    def check(self) -> None:
        informer, now = self._informer, time.monotonic()
        status = informer.status
        error = status.last_error
        if status.state is State.ABSENT:
            self._failing_since = None
            self._report(State.ABSENT, f"{informer.resource} is no longer served; waiting for it to return")
        elif error is not None:
            self._failing_since = self._failing_since or now
            lasting = now - self._failing_since > _LASTING_FAULT
            if not informer.synced:
                if lasting or not (is_transient(error) or isinstance(error, NotFound)):
                    raise SyncError(informer._cache.why_behind())
            elif isinstance(error, Forbidden) and self._never_watched():
                raise SyncError(informer._cache.why_behind())
            elif lasting:
                self._report(State.RETRYING, f"{informer._cache.why_behind()} (retrying)")
        elif status.state is State.WATCHING:
            self._failing_since = None
            if self._reported is not None:
                self._reported = None
                terminal.tell(f"Watching {informer._cache.scope.describe()} again.")

    def _never_watched(self) -> bool:
        return all(each.lists == 1 and each.just_listed for each in self._informer._cache.statuses())

    def _report(self, state: State, message: str) -> None:
        if state is not self._reported:
            self._reported = state
            terminal.tell(f"warning: {message}")
