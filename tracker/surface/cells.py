"""Reduce a cloud to how far the skin has risen in each cell."""

from dataclasses import dataclass

import numpy as np
from numba import njit

from tracker.geometry.grid import Array
from tracker.surface.skin import Skin

REACH_MM = 48.0  # Points further above or below the CT's skin are the couch, the gantry or the room.
BIN_MM = 2.0
BINS = round(2 * REACH_MM / BIN_MM)
_KEPT_BINS = 3  # On each side of the median's: wide enough not to bias ordinary depth noise.


@dataclass(frozen=True)
class Reading:
    """[z, x] over the skin's cells: the rise along the skin's normal, and the points that say so."""

    rise_mm: Array
    points: Array


@njit(forceinline=True, fastmath={"contract"})
def locate(points: Array, n: int, to_map: Array, front: Array, to_cell: Array) -> tuple[int, int, float]:
    """Point n's cell (row, column) and its height over the CT's skin, which is NaN off the skin."""
    x, y, z = points[n, 0], points[n, 1], points[n, 2]
    u = to_map[0, 0] * x + to_map[1, 0] * y + to_map[2, 0] * z + to_map[3, 0]
    v = to_map[0, 2] * x + to_map[1, 2] * y + to_map[2, 2] * z + to_map[3, 2]
    if not (0 <= u < np.float32(front.shape[1] - 1) and 0 <= v < np.float32(front.shape[0] - 1)):
        return 0, 0, np.float32(np.nan)  # type: ignore[return-value]
    i, k = np.uint32(u), np.uint32(v)
    i1, k1 = np.uint32(i + 1), np.uint32(k + 1)
    a, c = u - np.float32(i), v - np.float32(k)
    lower = front[k, i] + a * (front[k, i1] - front[k, i])
    upper = front[k1, i] + a * (front[k1, i1] - front[k1, i])
    depth = to_map[0, 1] * x + to_map[1, 1] * y + to_map[2, 1] * z + to_map[3, 1]
    return int(v * to_cell[2] + to_cell[3]), int(u * to_cell[0] + to_cell[1]), lower + c * (upper - lower) - depth


@njit(forceinline=True, fastmath={"contract"})
def bin_of(height: float) -> int:
    """−1 for a height that is out of reach, or NaN."""
    return (
        int((height + np.float32(REACH_MM)) * np.float32(1 / BIN_MM))
        if abs(height) < np.float32(REACH_MM - 0.01)
        else -1
    )


@njit(forceinline=True, fastmath={"contract"})
def trimmed_mean(bins: Array) -> tuple[float, float]:
    """The mean and count of the points near the median, from one cell's (count, sum) histogram."""
    total = 0.0
    for b in range(BINS):
        total += bins[b, 0]
    middle, below = 0, bins[0, 0]
    while below < total / 2:
        middle += 1
        below += bins[middle, 0]
    count = height = 0.0
    for b in range(max(middle - _KEPT_BINS, 0), min(middle + _KEPT_BINS + 1, BINS)):
        count += bins[b, 0]
        height += bins[b, 1]
    return height / max(count, 1.0), count


# Without `_nrt=False`, counting references to the arrays takes five times as long as the work.
@njit(cache=True, nogil=True, fastmath={"contract", "arcp"}, error_model="numpy", _nrt=False)
def _measure(points: Array, to_map: Array, front: Array, to_cell: Array, bins: Array, out: Array) -> None:
    for n in range(len(points)):
        row, column, height = locate(points, n, to_map, front, to_cell)
        b = bin_of(height)
        if b >= 0:
            bins[np.uint32(row), np.uint32(column), np.uint32(b), 0] += np.float32(1)
            bins[np.uint32(row), np.uint32(column), np.uint32(b), 1] += height
    for row in range(bins.shape[0]):
        for column in range(bins.shape[1]):
            out[0, row, column], out[1, row, column] = trimmed_mean(bins[row, column])


class CellReader:
    def __init__(self, skin: Skin) -> None:
        self.skin = skin
        (x0, _, z0), (dx, _, dz) = skin.grid.frame
        self._map_from_patient = np.array([[1 / dx, 0, 0, -x0 / dx], [0, 1, 0, 0], [0, 0, 1 / dz, -z0 / dz]])
        scale = np.divide(skin.grid.spacing_mm, skin.cells.spacing_mm)
        offset = np.subtract(skin.grid.origin_mm, skin.cells.origin_mm) / skin.cells.spacing_mm + 0.5
        self.to_cell = np.array([scale[0], offset[0], scale[2], offset[2]], np.float32)
        self._bins = np.zeros((*skin.usable.shape, BINS, 2), np.float32)
        self._means = np.zeros((2, *skin.usable.shape), np.float32)

    def _measure(self, points: Array, to_map: Array) -> None:
        points = points.view()
        points.flags.writeable = False  # One signature, so nothing compiles while serving.
        self._bins.fill(0)
        _measure(points, to_map, self.skin.front_mm, self.to_cell, self._bins, self._means)

    def read(self, points: Array, patient_from_cloud: Array) -> Reading:
        """`points` is N × 3 float32, in any order, with non-finite rows for missing pixels."""
        self._measure(
            np.ascontiguousarray(points, np.float32),
            np.ascontiguousarray((self._map_from_patient @ patient_from_cloud).T, np.float32),
        )
        heights, counts = np.asarray(self._means)
        return Reading(heights * -self.skin.normals[1], counts * self.skin.usable)
