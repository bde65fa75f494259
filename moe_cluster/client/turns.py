"""Whose turn it is among replicas. Calls take turns, but an engine stays where it is, to travel in its convoy.

An engine is a caller whose calls are mostly for the layer after a recent one's, with up to 16 passes under way.
"""

from collections import deque
from contextlib import suppress

_PASSES = 16  # through the layers, that one caller may have under way at once
_MOST_EVIDENCE = 8


class Turns:
    """It knows an engine by its calls: most are for the layer after that of a recent one. Threads may share it."""

    def __init__(self, first: int) -> None:
        self.current = first
        self._evidence = 0  # that the caller is an engine
        self._expected: deque[int] = deque(maxlen=_PASSES)

    @property
    def is_engine(self) -> bool:
        return self._evidence >= _MOST_EVIDENCE // 2

    def take(self, layer: int, following: dict[int, int]) -> int:
        """The turn of a call for `layer`."""
        change = -2
        with suppress(ValueError, IndexError, RuntimeError):  # The last two mean that another thread is at it.
            self._expected.remove(layer)
            change = 1
        self._evidence = max(0, min(self._evidence + change, _MOST_EVIDENCE))
        if following.get(layer, layer) != layer:  # With only one layer, nothing shows an engine.
            self._expected.append(following[layer])
        self.current += not self._evidence
        return self.current
