"""The event loop of a process that we own."""

import asyncio


def new_loop() -> asyncio.AbstractEventLoop:
    try:
        from uvloop import new_event_loop
    except ImportError:
        return asyncio.SelectorEventLoop()
    return new_event_loop()
