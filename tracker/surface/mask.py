"""The fractional body mask: the cameras' skin in front, the CT's behind, blended at the flanks."""

import numpy as np
from numba import njit

from tracker.geometry.grid import Array, Grid, axis_weights, resample
from tracker.patient.anatomy import Anatomy
from tracker.surface.skin import Skin


def lifted(body: Array, depth: Array, lift: Array) -> Array:
    """A voxel's share of body once the skin has lifted.

    `depth` runs from the CT's skin to the voxel's back face; it and `lift` are in voxels. Clipping is
    spelled with `abs` so that the one formula serves Numba's scalars and PyTorch's tensors.
    """
    before = abs(depth) - abs(depth - 1)
    after = abs(depth + lift) - abs(depth + lift - 1)
    share = body + (after - before) / 2
    return (abs(share) - abs(share - 1) + 1) / 2


_lifted_voxel = njit(inline="always")(lifted)


@njit(cache=True, nogil=True, fastmath=True)
def _build(out: Array, body: Array, depth: Array, lift: Array, scale: float, rounding: float) -> None:
    for k in range(body.shape[0]):
        for j in range(body.shape[1]):
            for i in range(body.shape[2]):
                out[k, j, i] = _lifted_voxel(body[k, j, i], depth[k, i] + j, lift[k, i]) * scale + rounding


class BodyMask:
    """Builds masks on one grid."""

    def __init__(self, anatomy: Anatomy, skin: Skin, grid: Grid) -> None:
        self.grid = grid
        self.cells = skin.usable.shape
        self.reference = resample(anatomy.body, anatomy.grid, grid)
        self.first_depth = ((grid.origin_mm[1] - skin.heights_on(grid)) / grid.spacing_mm[1] + 0.5).astype(np.float32)
        self._along_x, _, self._along_z = map(axis_weights, skin.cells.axes(), grid.axes())
        self._voxels_per_rise = skin.lift_per_rise / np.float32(grid.spacing_mm[1])

    def lift(self, rise_mm: Array) -> Array:
        """How many voxels the skin of each [z, x] column has lifted."""
        return np.asarray(self._along_z @ (rise_mm * self._voxels_per_rise) @ self._along_x.T, np.float32)

    def shares(self, rise_mm: Array, out: Array) -> Array:
        """Write float32 shares, 0 to 1."""
        _build(out, self.reference, self.first_depth, self.lift(rise_mm), 1.0, 0.0)
        return out

    def as_bytes(self, rise_mm: Array) -> Array:
        """uint8 shares, 0 to 255."""
        out = np.empty(self.grid.shape, np.uint8)
        _build(out, self.reference, self.first_depth, self.lift(rise_mm), 255.0, 0.5)
        return out
