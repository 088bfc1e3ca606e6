"""Makes time pass faster inside a command, so that its backoffs, delays and polls end sooner."""

import selectors
import time

import uvloop


class AdjustableTime:
    """A replacement for ``time.time`` that adds the result of ``get_offset``.

    The fork server installs one before its imports, so that a reference taken at import time, as
    in ``field(default_factory=time.time)``, follows a clock that is accelerated after the fork.
    """

    def __init__(self):
        self._real_time = time.time
        self.get_offset = lambda: 0

    def __call__(self):
        return self._real_time() + self.get_offset()


def install_adjustable_time():
    if not isinstance(time.time, AdjustableTime):
        time.time = AdjustableTime()


def accelerate_clock(speed, epoch):
    """Run this process's clocks, sleeps and event-loop timers ``speed`` times as fast.

    ``epoch`` is the ``time.monotonic()`` at which the fast clock agreed with the real one, so
    processes with the same ``epoch`` agree on the time. CPU time, ``datetime.now``, file times,
    lock timeouts and other processes (subprocesses, Redis, the test's servers) are unaffected.
    """
    real_monotonic = time.monotonic
    real_sleep = time.sleep
    real_select = selectors.DefaultSelector.select

    def get_offset():
        return (real_monotonic() - epoch) * (speed - 1)

    def select(selector, timeout=None):
        return real_select(selector, timeout and timeout / speed)

    class FastLoop(uvloop.Loop):
        def time(self):
            return time.monotonic()

        def call_later(self, delay, callback, *arguments, context=None):
            return super().call_later(delay / speed, callback, *arguments, context=context)

    time.monotonic = lambda: real_monotonic() + get_offset()
    install_adjustable_time()
    time.time.get_offset = get_offset
    time.sleep = lambda seconds: real_sleep(seconds / speed)
    selectors.DefaultSelector.select = select
    uvloop.Loop = FastLoop
