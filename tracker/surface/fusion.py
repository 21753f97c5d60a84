"""From noisy cells with holes and foreign objects to the whole front skin's motion."""

from dataclasses import dataclass

import numpy as np
from numba import njit

from tracker.geometry.grid import Array
from tracker.surface.cells import Reading
from tracker.surface.skin import Skin

_STEP_MM = 4.0  # Skin never steps this much between neighbouring cells; the edge of a hand does.
_OUTLIER_MM = 3.5
_SMALLEST_PATCH = 6
_WAVES = 6  # Cosines along each axis.
_POINT_NOISE_MM = 1.0
_CELL_MISFIT_MM = 0.5
_SLIDE_SPREAD_MM = (10.0, 4.0)


@dataclass(frozen=True)
class Surface:
    rise_mm: Array  # [z, x] over the cells, along the skin's normal, holes filled.
    seen: Array  # The cells that the cameras saw as skin.
    coverage: float  # Their share of the front skin.
    noise_mm: float  # RMS of the seen cells around the smooth fit.


@njit(cache=True, nogil=True)
def _without_objects(rise: Array, seen: Array) -> Array:
    """Split the seen cells at steps, and drop the patches that are tiny or stand above their neighbours."""
    rows, columns = rise.shape
    patch = np.zeros((rows, columns), np.int32)
    sizes = np.zeros(rise.size + 1, np.int32)
    pending = np.empty((rise.size, 2), np.int64)
    count = 0
    for start in range(rise.size):
        row, column = divmod(start, columns)
        if not seen[row, column] or patch[row, column]:
            continue
        count += 1
        patch[row, column] = count
        pending[0, 0], pending[0, 1] = row, column
        waiting = 1
        while waiting:
            waiting -= 1
            row, column = pending[waiting, 0], pending[waiting, 1]
            sizes[count] += 1
            for r, c in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
                inside = 0 <= r < rows and 0 <= c < columns
                if inside and seen[r, c] and not patch[r, c] and abs(rise[r, c] - rise[row, column]) < _STEP_MM:
                    patch[r, c] = count
                    pending[waiting, 0], pending[waiting, 1] = r, c
                    waiting += 1
    above = np.zeros(count + 1, np.int32)
    for row in range(rows):
        for column in range(columns):
            # Three cells away too, to look across the shadow that an object casts.
            for r, c in ((row + 1, column), (row, column + 1), (row + 3, column), (row, column + 3)):
                if r < rows and c < columns and min(sizes[patch[r, c]], sizes[patch[row, column]]) >= _SMALLEST_PATCH:
                    step = rise[row, column] - rise[r, c]
                    if abs(step) > _STEP_MM:
                        above[patch[row, column]] += 1 if step > 0 else -1
                        above[patch[r, c]] -= 1 if step > 0 else -1
    half = sizes.sum() // 2
    skin = np.empty((rows, columns), np.bool_)
    for row in range(rows):
        for column in range(columns):
            size = sizes[patch[row, column]]
            skin[row, column] = size >= _SMALLEST_PATCH and (above[patch[row, column]] <= 0 or size > half)
    return skin


def _blur(size: int) -> Array:
    weights = np.exp(-0.5 * (np.arange(size)[:, None] - np.arange(size)) ** 2)
    return np.asarray(weights / np.sqrt(2 * np.pi), np.float32)


def waves(skin: Skin, count: int) -> tuple[Array, Array, Array]:
    """Smooth shapes over the usable cells, [cell, wave], with each one's order along z and along x."""
    x, _, z = skin.points_mm.T
    across = (x - skin.midline_mm) / np.abs(x - skin.midline_mm).max()
    along = (z - z.min()) / max(np.ptp(z), 1.0)
    i, j = (order.ravel() for order in np.mgrid[:count, :count])
    return np.cos(np.pi * i * (0.1 + 0.8 * along[:, None])) * np.cos(np.pi * j * (0.5 + 0.45 * across[:, None])), i, j


class Fuser:
    """Fits smooth waves and a slide to the cells, with a prior that keeps the fit calm inside holes."""

    def __init__(self, skin: Skin) -> None:
        self._usable = skin.usable
        shapes, i, j = waves(skin, _WAVES)
        spread_mm = np.where(j % 2 == 0, 5.0, 0.8) / (1 + (i / 1.5) ** 2 + (j / 2.5) ** 2) ** 1.2
        slides = skin.normals[::2, skin.usable].T * _SLIDE_SPREAD_MM
        self._modes = np.hstack([shapes * spread_mm, slides]).astype(np.float32)
        self._blurs = [_blur(size) for size in skin.usable.shape]

    def _fit(self, rise: Array, weights: Array) -> Array:
        weighted = self._modes.T * weights
        normal = (weighted @ self._modes).astype(np.float64) + np.eye(len(weighted))
        return np.linalg.solve(normal, weighted @ rise).astype(np.float32)

    def _spread(self, values: Array) -> Array:
        full = np.zeros(self._usable.shape, values.dtype)
        full[self._usable] = values
        return full

    def fuse(self, reading: Reading) -> Surface:
        rise, points = reading.rise_mm[self._usable], reading.points[self._usable]
        trust = points / (_POINT_NOISE_MM**2 + points * _CELL_MISFIT_MM**2)
        seen = _without_objects(reading.rise_mm, reading.points > 0)[self._usable]
        for _ in range(4):
            amounts = self._fit(rise, trust * seen)
            misfit = rise - self._modes @ amounts
            fitted, seen = seen, (points > 0) & (np.abs(misfit) < _OUTLIER_MM)
            if np.array_equal(fitted, seen):
                break
        along_z, along_x = self._blurs
        weight, detail = (along_z @ self._spread(trust * seen * part) @ along_x for part in (np.float32(1), misfit))
        smooth = self._modes @ amounts + (detail / (weight + 0.3))[self._usable]
        noise_mm = float(np.sqrt(seen @ misfit**2 / max(int(seen.sum()), 1)))
        return Surface(self._spread(smooth), self._spread(seen), float(seen.mean()), noise_mm)
