"""An event loop whose short timers are on time."""

import asyncio
import select
import selectors

_MOST_FILES = 1024  # that `select` can name


class _FineSelector(selectors.DefaultSelector):
    """epoll rounds a wait up to a whole millisecond, which is longer than an engine's attention may take."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout and timeout < 2e-3 and self.fileno() < _MOST_FILES:
            select.select([self], [], [], timeout)
            timeout = 0
        return super().select(timeout)


def fine_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_FineSelector())
