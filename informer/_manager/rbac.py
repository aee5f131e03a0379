"""`monitoring.rbac_rules`: collects the rights that parts have recorded, and writes them as RBAC rules."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from informer._cache.shared_cache import AnyCache
from informer._cache.view import CacheView
from informer._client.client import Client
from informer._client.rights import Right, RightsRecord
from informer._informers.clusters import ManyClusters
from informer._informers.informer_set import ManyKinds
from informer._manager.parts import Part, Parts


def rules_for(given: tuple[Part, ...]) -> list[dict[str, Any]]:
    parts = Parts("rbac_rules", given)
    records = dict.fromkeys(_records(given, parts))
    clusters = [pool.settings.client.rights for pool in parts.cluster_pools()]
    clusters += [each.rights for each in parts.cluster_caches()]
    for record, cluster in itertools.product(records, clusters):
        record.look_up_kinds_in(cluster)
    return _as_rules({right for record in records for right in record.rights()})


def _records(given: tuple[Part, ...], parts: Parts) -> Iterator[RightsRecord]:
    for cache in parts.caches():
        _wait_for_kinds(cache)
    yield from (each._rest.rights for each in given if isinstance(each, Client))
    yield from (fleet.rights for fleet in parts.fleets)
    for pool in (*parts.factories, *parts.cluster_pools()):
        yield from (pool.settings.client.rights, pool.client._rest.rights)
    yield from (engine.client._rest.rights for engine in parts.engines)
    yield from (candidate.rights for candidate in parts.candidates())
    # A stopped cache counts too, because a test may ask after it has left its `with` blocks.
    for cache in (
        *(each._cache for each in given if isinstance(each, CacheView)),
        *(listener.cache for listener in parts.listeners),
        *(each for engine in parts.engines for each in engine.caches()),
    ):
        yield from (each.rights for each in (*cache.scope.origins(), cache))


def _wait_for_kinds(cache: AnyCache) -> None:
    """Wait for the first sync of an InformerSet whose kinds are chosen by what the cluster serves.

    Also wait for a Fleet's set, which looks its kind up only after the call that made the set has returned.
    """
    scope = cache.scope
    must_wait = isinstance(scope, ManyClusters) or (
        isinstance(scope, ManyKinds) and not scope.has_named_its_kinds()
    )
    if must_wait and not cache.stopped:
        cache.block(cache.first_sync(cache.sync_timeout))


def _as_rules(rights: set[Right]) -> list[dict[str, Any]]:
    """Return sorted rules. The resources of one API group share a rule if their verbs and names are equal."""
    verbs: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for right in sorted(rights):
        if not right.name or right._replace(name="") not in rights:
            verbs[right.group, right.resource, right.name].append(right.verb)
    rules: dict[object, dict[str, Any]] = {}
    for (group, resource, name), allowed in sorted(verbs.items()):
        names = {"resourceNames": [name]} if name else {}
        blank = {"apiGroups": [group], "resources": [], **names, "verbs": allowed}
        rules.setdefault((group, name, *allowed), blank)["resources"].append(resource)
    return list(rules.values())
