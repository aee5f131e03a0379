"""Shared informers, leader election and controllers for Kubernetes.

Names are imported on first use, so that the pytest plugin costs nothing where no test needs it.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

if TYPE_CHECKING:
    from informer import finalizers as finalizers
    from informer import monitoring as monitoring
    from informer import predicates as predicates
    from informer import typing as typing
    from informer._cache.handlers import AsyncEventHandler, EventHandler
    from informer._cache.reflector_state import InformerStatus, State
    from informer._cache.stream import DeltaStream
    from informer._cache.subscription import Subscription
    from informer._client.client import Client
    from informer._controller.controller import Controller
    from informer._controller.results import Requeue
    from informer._controller.work import current_reconcile
    from informer._controller.workqueue import WorkQueue
    from informer._informers.factory import InformerFactory
    from informer._informers.fleet import Fleet
    from informer._informers.informer import Informer
    from informer._informers.informer_set import InformerSet
    from informer._informers.kinds import EVERYTHING
    from informer._leaderelection.elector import LeaderElector
    from informer._leaderelection.shards import Shards
    from informer._manager.run import run, run_async
    from informer._model.body import adopt, set_condition
    from informer._model.delta import Cause, Delta, DeltaType
    from informer._model.errors import (
        AlreadyExists,
        ApiError,
        ConfigError,
        Conflict,
        Forbidden,
        InformerError,
        Invalid,
        NotFound,
        NotLeader,
        NotOwned,
        StreamClosed,
        SyncError,
        TerminalError,
        UnknownResource,
        Unreachable,
    )
    from informer._model.object import Object
    from informer._model.resource import Resource
    from informer._runtime.leadership import Leadership
    from informer._runtime.term import Term
else:
    _HOMES = {
        "_client.client": "Client",
        "_informers.factory": "InformerFactory",
        "_informers.fleet": "Fleet",
        "_cache.handlers": "AsyncEventHandler EventHandler",
        "_informers.informer": "Informer",
        "_informers.informer_set": "InformerSet",
        "_informers.kinds": "EVERYTHING",
        "_runtime.leadership": "Leadership",
        "_runtime.term": "Term",
        "_cache.reflector_state": "InformerStatus State",
        "_cache.stream": "DeltaStream",
        "_cache.subscription": "Subscription",
        "_controller.controller": "Controller",
        "_controller.results": "Requeue",
        "_leaderelection.elector": "LeaderElector",
        "_leaderelection.shards": "Shards",
        "_manager.run": "run run_async",
        "_controller.work": "current_reconcile",
        "_controller.workqueue": "WorkQueue",
        "_model.body": "adopt set_condition",
        "_model.delta": "Cause Delta DeltaType",
        "_model.errors": "AlreadyExists ApiError ConfigError Conflict Forbidden InformerError Invalid "
        "NotFound NotLeader NotOwned StreamClosed SyncError TerminalError UnknownResource Unreachable",
        "_model.object": "Object",
        "_model.resource": "Resource",
    }

    def __getattr__(name: str) -> object:
        if name in ("finalizers", "monitoring", "predicates", "typing"):
            return _import_module(f"informer.{name}")
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(_import_module(f"informer.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'informer' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "finalizers", "monitoring", "predicates", "typing"]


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
    "Fleet",
    "Forbidden",
    "Informer",
    "InformerError",
    "InformerFactory",
    "InformerSet",
    "InformerStatus",
    "Invalid",
    "LeaderElector",
    "Leadership",
    "NotFound",
    "NotLeader",
    "NotOwned",
    "Object",
    "Requeue",
    "Resource",
    "Shards",
    "State",
    "StreamClosed",
    "Subscription",
    "SyncError",
    "Term",
    "TerminalError",
    "UnknownResource",
    "Unreachable",
    "WorkQueue",
    "adopt",
    "current_reconcile",
    "run",
    "run_async",
    "set_condition",
]
