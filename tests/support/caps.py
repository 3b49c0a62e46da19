"""Caps that only runaway work reaches. Time is this process's CPU, so load changes nothing."""

import resource
import signal
from contextlib import contextmanager

import psutil


def _overrun(*_):
    raise AssertionError("It used up its CPU time.")


@contextmanager
def capped(seconds=20, megabytes=2048):
    """`megabytes` is address space beyond what the process has now."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + megabytes * 2**20, before[1])
    )
    handler = signal.signal(signal.SIGPROF, _overrun)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, before)
