"""Undertow watches a patient's skin and reports the motion beneath it, live."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tracker.errors import UndertowError
    from tracker.stream.client import ArrayMessage, Camera, Subscriber, control
    from tracker.stream.wire import State, TargetState

__all__ = ["ArrayMessage", "Camera", "State", "Subscriber", "TargetState", "UndertowError", "control"]


def __getattr__(name: str) -> object:
    """Loaded on first use, so that the command line starts without NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'undertow' has no attribute {name!r}")
    return getattr(import_module("tracker.stream.wire" if name.endswith("State") else "tracker.stream.client"), name)
