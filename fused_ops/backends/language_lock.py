"""Triton's interpreter patches `triton.language` while it runs. Hold this lock to interpret, or to trace a kernel."""

import os
import threading

LANGUAGE_LOCK = threading.RLock()

# A fork waits its turn, so that the child gets neither a held lock nor a patched Triton.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LANGUAGE_LOCK.acquire, after_in_parent=LANGUAGE_LOCK.release, after_in_child=LANGUAGE_LOCK.release
    )
