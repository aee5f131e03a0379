"""What a Controller was given: its options, and the sources of its keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from informer._client.finalizer_patch import check_finalizer
from informer._delivery.cache import AnyCache
from informer._model import checks
from informer._model.delta import Delta
from informer._runtime.term import Leadership, Sharded, check_leadership


@dataclass(frozen=True)
class ControllerOptions:
    workers: int
    leader: Leadership | Sharded | None
    finalizer: str | None
    restore_finalizer: bool
    reconcile_timeout: float | None
    debounce: float
    max_per_second: float | None

    def __post_init__(self) -> None:
        checks.count("workers", self.workers)
        check_leadership(self.leader)
        if self.finalizer is not None:
            check_finalizer(self.finalizer)
        checks.optional_seconds("reconcile_timeout", self.reconcile_timeout)
        checks.seconds("debounce", self.debounce, zero=True)
        rate = self.max_per_second
        if isinstance(rate, bool) or not isinstance(rate, int | float | None):
            raise TypeError(f"max_per_second is a number, or None for no limit, not {type(rate).__name__}")
        if rate is not None and not rate > 0:
            raise ValueError(f"max_per_second must be above 0, or None for no limit, not {rate}")

    @property
    def interval(self) -> float:
        """The least time between the starts of two reconciles."""
        return 1 / self.max_per_second if self.max_per_second else 0


@dataclass(frozen=True)
class Source:
    cache: AnyCache
    keys_of: Callable[[Delta], Iterable[str]]
    predicate: Callable[[Delta], object] | None = None
    resync: float | None = None
    replay_leaves: bool = False
    close: Callable[[], None] = lambda: None  # called once the controller has stopped
    is_own: bool = False  # each object maps to its own key
