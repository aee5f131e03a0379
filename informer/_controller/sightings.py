"""Sightings: what is known of an object without a request, from caches and the reconcile's own writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from informer._client.api_call import ApiCall
from informer._controller.work import current_work
from informer._delivery.cache import AnyCache, SharedCache
from informer._informers.one_kind import OneKind
from informer._model.names import version_order
from informer._model.object import Object, ends_deletion, group_kind
from informer._model.resource import Resource, ResourceName


class Sightings:
    def __init__(self, caches: Callable[[], Sequence[AnyCache]]) -> None:
        self._caches = caches

    def informers(self) -> list[SharedCache[OneKind]]:
        """With each set taken apart into its kinds."""
        return [each for cache in self._caches() for each in cache.scope.origins()]

    def resources(self) -> list[Resource]:
        return [resource for each in self.informers() if (resource := each.scope.kind.resource)]

    def of_kind(self, resource: Resource) -> list[SharedCache[OneKind]]:
        return [each for each in self.informers() if each.scope.is_kind(resource)]

    async def resolve(self, call: ApiCall, spelling: ResourceName) -> Resource:
        """Discovery is read again now and then, which a kind that an informer knows can do without."""
        known = next((each for each in self.resources() if spelling.rank(each) == 0), None)
        return known or await call.resolve(spelling)

    def cached(self, resource: Resource, key: str) -> list[Object]:
        return [obj for each in self.of_kind(resource) if (obj := each.store.get(key)) is not None]

    def latest(self, resource: Resource, key: str, *others: Object) -> Object | None:
        """The newest state under that key. The server may have a newer one still."""
        found, work, kind = (
            [*self.cached(resource, key), *others],
            current_work(),
            (resource.group, resource.kind),
        )
        for write in reversed(work.writes if work else ()):
            written = write.object
            if written.key == key and group_kind(written) == kind:
                if write.gone or ends_deletion(written):
                    found = [each for each in found if each.uid != written.uid]
                else:
                    found.append(written)
                break
        return max(found, key=freshness, default=None)


def freshness(obj: Object) -> tuple[object, bool]:
    return version_order(obj.resource_version), not obj.partial
