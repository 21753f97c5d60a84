"""Trilinear sampling at arbitrary points, and the inverse of a displacement field."""

import numpy as np
from numba import njit

from tracker.geometry.grid import Array, Grid


@njit(inline="always", fastmath=True)
def bracket(index: float, size: int) -> tuple[int, float]:
    """The lower of the two samples around `index`, and the upper one's weight. Edges repeat."""
    index = min(max(index, 0.0), size - 1.0)
    low = min(int(index), size - 2)
    return low, index - low


@njit(cache=True, nogil=True, fastmath=True)
def _sample(values: Array, frame: Array, points: Array) -> Array:
    out = np.empty((len(points), values.shape[3]), np.float32)
    for n in range(len(points)):
        i, a = bracket((points[n, 0] - frame[0, 0]) / frame[1, 0], values.shape[2])
        j, b = bracket((points[n, 1] - frame[0, 1]) / frame[1, 1], values.shape[1])
        k, c = bracket((points[n, 2] - frame[0, 2]) / frame[1, 2], values.shape[0])
        for channel in range(values.shape[3]):
            total = 0.0
            for dk in range(2):
                near = values[k + dk, j, i, channel] * (1 - a) + values[k + dk, j, i + 1, channel] * a
                far = values[k + dk, j + 1, i, channel] * (1 - a) + values[k + dk, j + 1, i + 1, channel] * a
                total += (near * (1 - b) + far * b) * (c if dk else 1 - c)
            out[n, channel] = total
    return out


def sample(values: Array, grid: Grid, points_mm: Array) -> Array:
    """Values [z, y, x] or [z, y, x, c] at finite points [..., 3]. Beyond the grid the edge repeats."""
    channels = np.ascontiguousarray(values, np.float32).reshape(*grid.shape, -1)
    found = _sample(channels, grid.frame, np.ascontiguousarray(points_mm, np.float32).reshape(-1, 3))
    return found.reshape(points_mm.shape[:-1] + values.shape[3:])


def solve_inverse(field: Array, grid: Grid, points_mm: Array, steps: int = 40) -> tuple[Array, Array]:
    """For each point q, the p with p + field(p) = q, and by how many millimetres it still misses."""
    found = points_mm.astype(np.float32)
    for step in range(steps):
        miss = found + sample(field, grid, found) - points_mm
        if np.abs(miss).max(initial=0) < 2e-3:
            break
        # Whole steps are quickest; half steps also converge where tissue is squeezed to a third.
        found -= miss if step < 6 else miss / 2
    return found, np.linalg.norm(miss, axis=-1)
