"""Combine the latest readings of unsynchronised cameras into one."""

from dataclasses import dataclass

import numpy as np

from tracker.geometry.grid import Array
from tracker.surface.cells import Reading

MAX_AGE_US = 70_000
_BLOCKED_SHARE = 0.25  # Of the cells that the best camera sees.
_OVERLAP_CELLS = 30


@dataclass(frozen=True)
class View:
    camera: str
    seq: int
    t_capture_us: int
    reading: Reading


@dataclass(frozen=True)
class Combined:
    reading: Reading
    views: list[View]  # Oldest first.
    disagreement_mm: float


class Views:
    def __init__(self) -> None:
        self._latest: dict[str, View] = {}
        self._speeds: dict[str, Array] = {}  # Of each cell, in millimetres per microsecond.

    def forget(self) -> None:
        self._latest.clear()
        self._speeds.clear()

    def add(self, view: View) -> Combined:
        before = self._latest.get(view.camera)
        speed: Array = np.zeros_like(view.reading.rise_mm)
        if (
            before
            and 0 < (step_us := view.t_capture_us - before.t_capture_us) < 2 * MAX_AGE_US
            and len(self._latest) > 1
        ):
            change = (view.reading.rise_mm - before.reading.rise_mm) * (view.reading.points * before.reading.points > 0)
            speed = 0.6 * self._speeds[view.camera] + 0.4 * np.clip(change / step_us, -5e-5, 5e-5)
        self._latest[view.camera], self._speeds[view.camera] = view, speed
        now_us = max(other.t_capture_us for other in self._latest.values())
        self._latest = {
            name: other for name, other in self._latest.items() if now_us - other.t_capture_us < 10 * MAX_AGE_US
        }
        views = sorted(
            (v for v in self._latest.values() if now_us - v.t_capture_us <= MAX_AGE_US), key=lambda v: v.t_capture_us
        )
        cells = [np.count_nonzero(v.reading.points) for v in views]
        views = [v for v, count in zip(views, cells, strict=True) if count >= _BLOCKED_SHARE * max(cells)]
        if len(views) == 1:
            return Combined(views[0].reading, views, 0.0)

        # Older readings are carried forward to the newest one's time.
        rises = np.array(
            [v.reading.rise_mm + self._speeds[v.camera] * (views[-1].t_capture_us - v.t_capture_us) for v in views]
        )
        points = np.array([v.reading.points for v in views])
        disagreement_mm = 0.0
        for a, b in zip(*np.triu_indices(len(views), 1), strict=True):
            if (overlap := points[a] * points[b] > 0).sum() >= _OVERLAP_CELLS:
                # Depth noise makes sparse cells differ too, and is no disagreement.
                noise_mm = np.sqrt(1 / points[a, overlap] + 1 / points[b, overlap])
                disagreement_mm = max(
                    disagreement_mm, float(np.quantile(np.abs(rises[a] - rises[b])[overlap] - noise_mm, 0.6))
                )
        total = points.sum(axis=0)
        return Combined(Reading((rises * points).sum(axis=0) / np.maximum(total, 1e-6), total), views, disagreement_mm)
