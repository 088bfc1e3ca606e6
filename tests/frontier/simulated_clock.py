"""A clock that advances only when a test advances it."""

import heapq
import itertools

from searchengine.system.clock import Clock

START = 1e9


class Timer(list):
    """A heap item: the expiry time, a sequence number and the callback."""

    def cancel(self):
        self[2] = lambda: None


class SimulatedClock:
    def __init__(self):
        self.now = START
        self.timers = []
        self._sequence = itertools.count()
        self.clock = Clock(lambda: self.now, self.call_later)

    def call_later(self, seconds, callback, *arguments):
        timer = Timer([self.now + seconds, next(self._sequence), lambda: callback(*arguments)])
        heapq.heappush(self.timers, timer)
        return timer

    def advance(self, seconds):
        """Advance by ``seconds``, and run the timers that expire meanwhile."""
        deadline = self.now + seconds
        while self.timers and self.timers[0][0] <= deadline:
            self.now, _, callback = heapq.heappop(self.timers)
            callback()
        self.now = deadline

    def advance_to_next_timer(self):
        self.advance(self.timers[0][0] - self.now)
