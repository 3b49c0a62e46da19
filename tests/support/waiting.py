import time


def wait_until(condition, timeout=30, *, explain=lambda: ""):
    """Returns the condition's first true value. The timeout is generous, so it measures nothing."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still not true after {timeout} s. {explain()}"
        time.sleep(0.01)
    return value
