"""An event loop that, when it would sleep, moves its clock instead."""

import asyncio
import selectors


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for something that will never come"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, function, *args):
        """A real thread would end at a moment that no seed decides."""
        future = self.create_future()
        future.set_result(function(*args))
        return future
