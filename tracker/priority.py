"""Threads that give way to the frame."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor


def _yield_to_frames() -> None:
    if sys.platform == "linux":  # Elsewhere niceness is the whole process's.
        os.nice(10)


def yielding_pool(threads: int, name: str) -> ThreadPoolExecutor:
    """Threads that these start inherit their low priority."""
    return ThreadPoolExecutor(threads, name, _yield_to_frames)
