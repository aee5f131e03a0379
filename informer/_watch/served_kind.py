"""Whether an informer's kind is served, and at which version.

_lock guards changes to all fields, which sets and the reflectors of several namespaces share.
No other lock is taken under it.
"""

from __future__ import annotations

from enum import Enum, auto

from informer._client.discovery import RESTMapper
from informer._model.resource import Resource, ResourceName
from informer._runtime import fork
from informer._runtime.log import log


class Verdict(Enum):
    UNCHANGED = auto()
    MOVED = auto()
    GONE = auto()


class ServedKind:
    def __init__(self, spelling: ResourceName, resource: Resource | None) -> None:
        self.spelling = spelling
        self.resource = resource  # the last known, if the kind is gone
        self.missing_at = 0.0  # of the latest discovery that lacked it
        self._lock = fork.lock()
        self._pinned = False  # a caller named the version
        self._follows = False  # a caller named none
        self._reported_gone = False
        self._read_at = 0.0  # of the discovery that last chose the version

    def share(self, spelling: ResourceName, resource: Resource | None) -> bool:
        """Whether a caller who wrote `spelling`, and for whom discovery found `resource`, means this."""
        with self._lock:
            mine = self.resource
            if resource is None:
                same = spelling == self.spelling or (mine is not None and spelling.rank(mine) is not None)
            elif mine is None:
                same = self.spelling.rank(resource) is not None
            elif self._follows and not spelling.fixes_version(resource):
                same = str(mine) == str(resource)
            else:
                same = (str(mine), mine.version) == (str(resource), resource.version)
            if same and (known := resource or mine) is not None:
                self._note(spelling, known)
            return same

    def _note(self, spelling: ResourceName, resource: Resource) -> None:
        self._pinned |= spelling.fixes_version(resource)
        self._follows |= not spelling.fixes_version(resource)

    def judge(self, mapper: RESTMapper, tried: Resource) -> Verdict:
        """What fresh discovery makes of a refusal to serve `tried`."""
        versions = mapper.versions_of(tried)
        with self._lock:
            if tried in versions:
                return Verdict.UNCHANGED
            if (found := self._choose(versions, tried)) is not None:
                self.resource, self._read_at = found, mapper.read_at
                return Verdict.MOVED
            if versions or not mapper.knows(tried.group):
                return Verdict.UNCHANGED
            report, self._reported_gone = not self._reported_gone, True
        if report:
            log.warning("the kind is no longer served; waiting for it to return", resource=str(tried))
        return Verdict.GONE

    def find(self, mapper: RESTMapper) -> bool:
        """Whether a kind that was absent is served now."""
        with self._lock:
            last = self.resource
            found = (
                mapper.find(self.spelling) if last is None else self._choose(mapper.versions_of(last), last)
            )
            if found is not None:
                self.resource, self._read_at = found, mapper.read_at
                self._note(self.spelling, found)
            else:
                self.missing_at = max(self.missing_at, mapper.read_at)
            return found is not None

    def _choose(self, versions: list[Resource], last: Resource) -> Resource | None:
        same = [each for each in versions if each.version == last.version]
        return next(iter((same if self._pinned else []) + (versions if self._follows else [])), None)

    def prefer(self, resource: Resource, mapper: RESTMapper) -> bool:
        """Move to the version that discovery now prefers, unless a caller named the present one."""
        with self._lock:
            # An older reading would send it back to a version that has just been found to be gone.
            moves = self.resource != resource and not self._pinned and mapper.read_at > self._read_at
            if moves:
                self.resource, self._read_at = resource, mapper.read_at
            return moves

    def listed(self) -> None:
        with self._lock:
            self._reported_gone = False

    def __str__(self) -> str:
        return str(self.resource or self.spelling)
