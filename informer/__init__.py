"""Shared informers, leader election and controllers for Kubernetes.

Names are imported on first use, so that the pytest plugin costs nothing where no test needs it.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from informer import finalizers as finalizers
    from informer import predicates as predicates
    from informer._api.client import Client
    from informer._cache.factory import InformerFactory
    from informer._cache.handlers import AsyncEventHandler, EventHandler
    from informer._cache.informer import Informer
    from informer._cache.informer_set import InformerSet
    from informer._cache.kind_choice import EVERYTHING
    from informer._cache.leadership import Leadership, Term
    from informer._cache.status import InformerStatus, State
    from informer._cache.stream import DeltaStream
    from informer._cache.subscription import Subscription
    from informer._control.controller import Controller
    from informer._control.election import LeaderElector
    from informer._control.reconciler import Requeue
    from informer._control.run import run, run_async
    from informer._control.workqueue import WorkQueue
    from informer._model.conditions import set_condition
    from informer._model.delta import Cause, Delta, DeltaType
    from informer._model.errors import (
        AlreadyExists,
        ApiError,
        ConfigError,
        Conflict,
        Forbidden,
        InformerError,
        NotFound,
        NotLeader,
        SyncError,
        UnknownResource,
        Unreachable,
    )
    from informer._model.object import Object
    from informer._model.ownership import adopt
    from informer._model.resource import Resource
else:
    _HOMES = {
        "_api.client": "Client",
        "_cache.factory": "InformerFactory",
        "_cache.handlers": "AsyncEventHandler EventHandler",
        "_cache.informer": "Informer",
        "_cache.informer_set": "InformerSet",
        "_cache.kind_choice": "EVERYTHING",
        "_cache.leadership": "Leadership Term",
        "_cache.status": "InformerStatus State",
        "_cache.stream": "DeltaStream",
        "_cache.subscription": "Subscription",
        "_control.controller": "Controller",
        "_control.reconciler": "Requeue",
        "_control.election": "LeaderElector",
        "_control.run": "run run_async",
        "_control.workqueue": "WorkQueue",
        "_model.conditions": "set_condition",
        "_model.delta": "Cause Delta DeltaType",
        "_model.errors": "AlreadyExists ApiError ConfigError Conflict Forbidden InformerError NotFound "
        "NotLeader SyncError UnknownResource Unreachable",
        "_model.object": "Object",
        "_model.ownership": "adopt",
        "_model.resource": "Resource",
    }

    def __getattr__(name: str) -> object:
        if name in ("finalizers", "predicates"):
            return _import_module(f"informer.{name}")
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(_import_module(f"informer.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'informer' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "finalizers", "predicates"]


__all__ = [
    "EVERYTHING",
    "AlreadyExists",
    "ApiError",
    "AsyncEventHandler",
    "Cause",
    "Client",
    "ConfigError",
    "Conflict",
    "Controller",
    "Delta",
    "DeltaStream",
    "DeltaType",
    "EventHandler",
    "Forbidden",
    "Informer",
    "InformerError",
    "InformerFactory",
    "InformerSet",
    "InformerStatus",
    "LeaderElector",
    "Leadership",
    "NotFound",
    "NotLeader",
    "Object",
    "Requeue",
    "Resource",
    "State",
    "Subscription",
    "SyncError",
    "Term",
    "UnknownResource",
    "Unreachable",
    "WorkQueue",
    "adopt",
    "run",
    "run_async",
    "set_condition",
]
