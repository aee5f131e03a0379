"""Readiness and metrics for a service that has its own probes and registry, and the rights that it needs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from informer._manager import parts as _parts
from informer._manager import rbac as _rbac
from informer._model import errors

if TYPE_CHECKING:
    from informer._manager.metrics import PartsCollector as Collector

__all__ = ["collector", "problems", "rbac_rules"]


def problems(*parts: _parts.Part) -> list[str]:
    """Return the reasons why `parts` are not ready, or an empty list if they are ready.

    These are the reasons that `/readyz` would list under `run(*parts)`. This call never waits.

    A `Fleet` is ready once every cache from `Fleet.informer` has synced. After that, a cluster that is down
    or refuses the login does not make the fleet unready. Informers from `fleet[name].informer(...)` are
    checked only if you also pass `fleet[name]`.
    """
    return _parts.Parts("problems", parts).problems()


def collector(*parts: _parts.Part) -> Collector:
    """Return a Prometheus collector of the metrics of `parts`, to register in your own registry.

    These are the metrics that `/metrics` would serve under `run(*parts)`. This needs the `metrics` extra.

    `informer_up` and `informer_seconds_since_contact` ignore a skipped namespace, unless every namespace is
    skipped. If two controllers are both named `audit`, the `controller` label also has each one's kind, as in
    `audit:pods`. If the labels would still be equal, `#2`, `#3` and so on are appended.

    The metrics of a factory that has a `name`, and of its controllers, have the label `cluster`.

    When a controller adds its finalizer to an object, that step counts as one reconcile in
    `controller_runtime_reconcile_total`, with `result="requeue"`.

    The collector follows a `Fleet` as clusters are added and removed. Each cluster's series have the label
    `cluster`. Each cache from `Fleet.informer` also has fleet-wide series, with no `cluster` label. The
    fleet-wide `informer_skipped` counts the clusters that cannot be read.
    """
    sorted_parts = _parts.Parts("collector", parts)
    try:
        from informer._manager.metrics import PartsCollector
    except ImportError:
        raise errors.ConfigError("metrics need prometheus-client: install kube-informer[metrics]") from None
    return PartsCollector(sorted_parts)


def rbac_rules(*parts: _parts.Part) -> list[dict[str, Any]]:
    """Return the `rules` of a Role or ClusterRole that `parts` need, merged and sorted.

    The rules cover the informers, Leases, finalizers, conditions and Events of `parts`. They also cover every
    call made so far through the parts' clients. They include the rights that are needed to recover from a
    conflict or a failure, even if none occurred. Call `rbac_rules` at the end of a test, and compare the
    result with your manifest. The parts may have stopped by then.

    A part is anything that `run` takes, including a `Client`. Each part adds these rules:

    - A factory adds the rules for its informers, the controllers on those informers, and `factory.client`.
    - A controller adds the rules for its informers, its elector and its own `client`.
    - An informer adds the rules for its watches, its calls of `fetch`, and its handlers' electors.
    - An InformerSet, a Subscription or a DeltaStream adds the rules of the informers behind it.
    - A `Fleet` adds the rules for its caches and for each of its clusters' factories, as one list.
    - A context manager of your own adds no rules.

    Every call through `factory.client` counts, including your test's set-up. So create the test's objects
    with a client that the factory does not use.

    If an InformerSet uses `EVERYTHING` or `crd_selector`, this call first waits until the set has looked for
    its kinds. The rules cover only the kinds that it has found. The call also waits for a fleet's caches to
    sync.

    The rules miss a few rare requests:

    - The admission plugin `OwnerReferencesPermissionEnforcement` can require `delete` on the child and
      `update` on the owner's `finalizers`. The rules normally include those rights, but may lack them in two
      cases: you write an owner reference by hand with `client.update`, or `ensure` restores an owner
      reference that somebody has edited.
    - When `ensure` takes over a child in another namespace, it first checks that the child's previous owner
      is gone. If the previous owner is of a different kind than the new owner, grant `get` on that kind.
    - After its kind is uninstalled, an informer watches the CRDs to notice a reinstall. That right is
      optional, because without it the informer polls.

    If an `optional` informer's kind is not installed, create that informer with the plural and the group, as
    in `widgets.example.com`. Otherwise this call cannot work out the rule, and raises `UnknownResource`.
    """
    return _rbac.rules_for(parts)
