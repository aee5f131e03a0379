"""One kind in an InformerSet, and whose fault it is if it cannot be read.

Only the set's thread changes a Member.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from informer._client.discovery import RESTMapper
from informer._informers.informer import Informer
from informer._informers.kind_monitor import KindMonitor
from informer._model.errors import ApiError, Forbidden
from informer._model.resource import Resource, ResourceName
from informer._watch.reflector import Reflector
from informer._watch.status import State

# A busy server throttles and drops connections, and that is no reason to sync without a kind.
_PATIENCE = 5.0
# A list that hangs, as on a dead conversion webhook, would take longer to fail than a sync may last.
_SILENCE = 20.0


@dataclass(eq=False)
class Member:
    informer: Informer
    spelling: ResourceName
    resource: Resource
    wake: Callable[[bool], None]  # told whether there is news
    followed: bool = False
    asked_at: float = 0.0  # the reading of discovery that last made it look for its kind
    # When each fault began, and its count of failures when discovery showed that the server was up.
    _witnessed: dict[Reflector, tuple[float, int]] = field(default_factory=dict)
    _seen: object = None
    _joined_at: float = field(default_factory=time.monotonic)

    def on_state_change(self) -> None:
        """Each renewed watch comes here too. That must not make an idle set look at all its kinds."""
        self.wake(self._state() != self._seen)

    def note_state(self) -> None:
        self._seen = self._state()

    def _state(self) -> object:
        return [
            (each.state, each.last_error, each.faults.count, each.lists)
            for each in self.informer._reflectors.values()
        ]

    def is_absent(self) -> bool:
        return self.informer.status.state is State.ABSENT

    def is_listed(self) -> bool:
        """Unlike `synced`, this is false for a kind that is back and has not been read yet."""
        return all(each.cursor is not None for each in self.informer._reflectors.values())

    def own_fault(self, mapper: RESTMapper, monitor: KindMonitor) -> str | None:
        """What is wrong with this kind, as against a hiccup or an outage of the whole server."""
        informer = self.informer
        if any(self._fails_alone(each, mapper, monitor) for each in informer._reflectors.values()):
            return informer._why_behind()
        if informer.status.state is State.WATCHING:
            return None
        resource = informer._kind.resource or self.resource
        return mapper.unknown.get((resource.group, resource.version))

    def silence(self, mapper: RESTMapper, monitor: KindMonitor) -> str | None:
        """Says so if its first list has long brought nothing, and the server still answers discovery."""
        waiting = [each for each in self.informer._reflectors.values() if each.cursor is None]
        if self.followed or not waiting or any(each.received or each.last_error for each in waiting):
            return None
        if _has_answered_since(self._joined_at + _SILENCE, mapper, monitor):
            return f"the server has not answered the list of {self.resource} within {_SILENCE:g} s"
        return None

    def _fails_alone(self, reflector: Reflector, mapper: RESTMapper, monitor: KindMonitor) -> bool:
        """Whether it was forbidden, or else failed both before and after the server answered discovery."""
        error, since, count = reflector.last_error, reflector.faults.since, reflector.faults.count
        if error is None or isinstance(error, Forbidden):
            return error is not None
        witnessed = self._witnessed.get(reflector)
        if witnessed is not None and witnessed[0] == since:
            return count > witnessed[1]
        lasting_at = since if isinstance(error, ApiError) and error.status != 429 else since + _PATIENCE
        if _has_answered_since(lasting_at, mapper, monitor):
            self._witnessed[reflector] = since, count
        return False


def _has_answered_since(moment: float, mapper: RESTMapper, monitor: KindMonitor) -> bool:
    """Whether discovery shows that the server is up. If it is too old to tell, it is read again."""
    if monitor.error is None and mapper.read_at <= moment < time.monotonic():
        monitor.look()
    return monitor.error is None and mapper.read_at > moment
