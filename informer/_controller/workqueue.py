"""WorkQueue: the public front of a KeyQueue."""

from __future__ import annotations

from typing import Generic

from informer._controller.key_queue import Key, KeyQueue, Lane
from informer._model import checks


class WorkQueue(Generic[Key]):
    """A thread-safe queue of keys. Workers call `get()`, do the work, and call `done(key)`.

    A key has one entry, however often it is added. One that is added while a worker has it comes out again
    after `done`. `retry` waits `first_delay`, and twice as long each time, up to `max_delay`. Fresh keys come
    before those whose delay is over, and those before the rest; none starves.
    """

    def __init__(self, *, first_delay: float = 0.005, max_delay: float = 300) -> None:
        self._inner_: KeyQueue[Key] = KeyQueue(
            checks.seconds("first_delay", first_delay), checks.seconds("max_delay", max_delay)
        )

    def add(self, key: Key, *, fresh: bool = True) -> None:
        """Make `key` ready now. With `fresh=False` it yields to fresh keys, but never starves."""
        self._inner_.add(_checked(key), Lane.FRESH if fresh else Lane.BACKGROUND)

    def add_after(self, key: Key, delay: float) -> None:
        """Make `key` ready in `delay` seconds, unless it is or will be sooner."""
        self._inner_.add_after(_checked(key), checks.seconds("delay", delay, zero=True))

    def retry(self, key: Key) -> float:
        """Count a failure, and add `key` after its backoff, which is returned."""
        return self._inner_.retry(_checked(key))

    def forget(self, key: Key) -> None:
        """Reset the backoff of `key`. Call it after a success."""
        self._inner_.forget(key)

    def failures(self, key: Key) -> int:
        """How often `key` has been retried since it was last forgotten."""
        return self._inner_.failures(key)

    def get(self, timeout: float | None = None) -> Key | None:
        """The next key, which is yours until `done`. None if the time runs out or the queue is shut down."""
        return self._inner_.get(checks.optional_seconds("timeout", timeout, zero=True))

    def done(self, key: Key) -> None:
        """Give back a key that `get` handed out."""
        self._inner_.done(key)

    def shutdown(self) -> None:
        """Drop what is pending, ignore later adds, and make every `get` return None."""
        self._inner_.shutdown()

    def __len__(self) -> int:
        """How many keys are ready: not those in a worker, nor those whose delay is still running."""
        return len(self._inner_)


def _checked(key: Key) -> Key:
    if key is None:
        raise ValueError("None cannot be a key: get() returns it to say that there is no key")
    return key
