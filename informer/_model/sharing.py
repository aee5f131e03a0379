"""One copy of the short texts that many objects have in common, such as the labels of a workload's Pods.

There is no lock: each use of the dict is a single atomic step, and a race costs only a second copy.
"""

from __future__ import annotations

_MAX_TEXTS = 4096
_MAX_BYTES = 1024


class _SharedTexts(dict[bytes, bytes]):
    def __missing__(self, text: bytes) -> bytes:
        if len(text) <= _MAX_BYTES:
            if len(self) >= _MAX_TEXTS:
                self.clear()
            self[text] = text
        return text


shared = _SharedTexts()  # `shared[text]` is equal to `text`
