"""Measure how late a camera's time stamps are, against a phantom whose motion is known."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from scipy.interpolate import CubicSpline

from tracker.errors import UndertowError
from tracker.gating.traces import Trace
from tracker.geometry.grid import Array
from tracker.geometry.room import Room, transform
from tracker.stream.wire import Cloud

_DELAYS_S = np.arange(-500, 501) / 1000
_REACH_MM = 250  # Around the isocentre, within which the phantom moves.
_WORST_DOUBT_MS = 3.0


def _delay_ms(camera: str, times_s: Array, centres_mm: Array, trace: Trace) -> float:
    known_s, first = np.unique(trace.times_s, return_index=True)
    inside = (times_s - _DELAYS_S[-1] >= known_s[0]) & (times_s - _DELAYS_S[0] <= known_s[-1])
    if inside.sum() < 60:
        raise UndertowError(
            f"The trace covers under 60 frames of camera {camera!r}. Its times must be Unix seconds, on the cameras' clock."
        )
    times_s, seen = times_s[inside], centres_mm[inside] - centres_mm[inside].mean(axis=0)
    # Of the three directions, the mix that is least noisy from frame to frame.
    whitened = seen @ np.linalg.inv(np.linalg.cholesky(np.cov(np.diff(seen, 2, axis=0).T) + 1e-12 * np.eye(3))).T
    signal = whitened @ np.linalg.svd(whitened, full_matrices=False)[2][0]
    values = trace.values[first] - trace.values.mean(axis=0)
    motion = CubicSpline(known_s, values @ np.linalg.svd(values, full_matrices=False)[2][0])
    # A curve rather than a line, since what the phantom hides and reveals is not in proportion to its motion.
    models = (np.vander(motion(times_s - delay_s), 4) for delay_s in _DELAYS_S)
    misfits = np.array([np.mean((model @ np.linalg.lstsq(model, signal)[0] - signal) ** 2) for model in models])
    best = int(misfits.argmin())
    plausible = _DELAYS_S[misfits <= misfits[best] * (1 + 4 / len(signal))]
    if misfits[best] > 0.1 * signal.var() or best in (0, len(misfits) - 1) or np.ptp(plausible) * 500 > _WORST_DOUBT_MS:
        raise UndertowError(
            f"Camera {camera!r} does not follow the trace closely enough to be timed. "
            "Move the phantom up and down by 20 mm or more, for at least 10 s, with a period of 2 to 5 s."
        )
    return round(float(_DELAYS_S[best]) * 1000, 1)


def measure_delays(clouds: Iterable[Cloud], trace: Trace, room: Room) -> dict[str, float]:
    samples: dict[str, list[Array]] = defaultdict(list)
    for cloud in clouds:
        if cloud.camera not in room.cameras:
            raise UndertowError(f"Camera {cloud.camera!r} is not in the room file. Run `undertow calibrate` first.")
        points = transform(np.array(room.cameras[cloud.camera].room_from_camera), cloud.points * cloud.mm_per_unit)
        if len(near := points[np.einsum("ij,ij->i", points, points) < _REACH_MM**2]):
            samples[cloud.camera].append(np.append(near.mean(axis=0, dtype=float), cloud.t_capture_us / 1e6))
    if not samples:
        raise UndertowError("No camera sees anything near the isocentre. Check the capture and the room file.")
    return {
        camera: _delay_ms(camera, np.array(rows)[:, 3], np.array(rows)[:, :3], trace)
        for camera, rows in samples.items()
    }
