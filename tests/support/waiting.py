import time


def wait_for(condition, what="a condition", timeout=60):
    """Poll until the condition gives something true, and return that."""
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise AssertionError(f"Timed out waiting for {what() if callable(what) else what}")
        # Most conditions are requests, and a long wait would spend a good part of a core on them.
        time.sleep(min(max(waited / 5, 0.02), 0.2))
    return result
