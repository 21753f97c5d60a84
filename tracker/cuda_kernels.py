"""The per-point and per-voxel work on a GPU, from the same functions as the CPU's kernels."""

import warnings
import weakref

import numpy as np
from numba import cuda

from tracker.errors import UndertowError
from tracker.geometry.grid import Array, Grid
from tracker.motion import warp
from tracker.patient.scan import AIR_HU, Scan
from tracker.surface import cells
from tracker.surface.skin import Skin

_THREADS = 128
_device = cuda.jit(device=True)
_locate, _bin_of, _trimmed_mean = (_device(f.py_func) for f in (cells.locate, cells.bin_of, cells.trimmed_mean))
_split, _mix = (_device(f.py_func) for f in (warp.split, warp.mix))
warnings.filterwarnings("ignore", ".*Grid size")  # There are few cells, whatever the GPU.


@cuda.jit
def _mark(flag: Array) -> None:
    flag[0] = 1


def require_cuda() -> None:
    """Compile and run a kernel, since finding the driver does not show that Numba can."""
    try:
        _mark[1, 1](flag := cuda.to_device(np.zeros(1)))
        flag.copy_to_host()
    except Exception as error:  # Numba, NumPy and the driver each fail in their own way.
        cause = str(error).strip().splitlines()[0]
        raise UndertowError(f'Numba cannot run on the GPU ({cause}). Run: pip install ".[cuda]"') from error


@cuda.jit
def _count_points(upload: Array, count: int, front: Array, to_cell: Array, bins: Array) -> None:
    """`upload` is four rows of the transposed matrix and then the points, so that one copy brings both."""
    n = cuda.grid(1)
    if n < count:
        row, column, height = _locate(upload, n + 4, upload, front, to_cell)
        b = _bin_of(height)
        if b >= 0:
            cuda.atomic.add(bins, (row, column, b, 0), 1)
            cuda.atomic.add(bins, (row, column, b, 1), height)


@cuda.jit
def _average_cells(bins: Array, out: Array) -> None:
    n = cuda.grid(1)
    row, column = n // bins.shape[1], n % bins.shape[1]
    if row < bins.shape[0]:
        out[0, row, column], out[1, row, column] = _trimmed_mean(bins[row, column])
        for b in range(bins.shape[2]):
            bins[row, column, b, 0] = bins[row, column, b, 1] = 0


class CudaCellReader(cells.CellReader):
    def __init__(self, skin: Skin) -> None:
        super().__init__(skin)
        self._stream = cuda.stream()
        self._resident = [
            cuda.to_device(values) for values in (skin.front_mm, self.to_cell, self._bins.astype(np.float64))
        ]
        self._means_on_gpu, self._means = cuda.to_device(self._means), cuda.pinned_array(self._means.shape, np.float32)
        self._room = 0

    def _measure(self, points: Array, to_map: Array) -> None:
        rows = len(points) + 4
        if not rows <= self._room <= 1.25 * rows + 64:  # The whole buffer is copied, so it follows the clouds' size.
            self._room = int(1.1 * rows)
            self._staged, self._upload = (
                cuda.pinned_array((self._room, 3), np.float32),
                cuda.device_array((self._room, 3), np.float32),
            )
        self._staged[:4], self._staged[4:rows] = to_map, points
        self._upload.copy_to_device(self._staged, self._stream)
        _count_points[rows // _THREADS + 1, _THREADS, self._stream](self._upload, len(points), *self._resident)
        _average_cells[self.skin.usable.size // 32 + 1, 32, self._stream](self._resident[2], self._means_on_gpu)
        self._means_on_gpu.copy_to_host(self._means, self._stream)
        self._stream.synchronize()


@_device
def _trilinear(values: Array, k: int, j: int, i: int, c: float, b: float, a: float) -> float:
    f = np.float32
    lower = _mix(
        _mix(f(values[k, j, i]), f(values[k, j, i + 1]), a),
        _mix(f(values[k, j + 1, i]), f(values[k, j + 1, i + 1]), a),
        b,
    )
    k += 1
    upper = _mix(
        _mix(f(values[k, j, i]), f(values[k, j, i + 1]), a),
        _mix(f(values[k, j + 1, i]), f(values[k, j + 1, i + 1]), a),
        b,
    )
    return _mix(lower, upper, c)


@_device
def _source(axis: int, index: int, shift_mm: float, maps: Array, size: int) -> tuple[int, float, bool]:
    return _split(
        maps[1, 0, axis] + maps[1, 1, axis] * np.float32(index) + maps[1, 2, axis] * shift_mm, np.float32(size)
    )


@cuda.jit
def _warp(out: Array, ct: Array, dvf: Array, maps: Array) -> None:
    i, j, k = cuda.grid(3)
    if i < out.shape[2] and j < out.shape[1]:
        x, a = _split(maps[0, 0, 0] + maps[0, 1, 0] * np.float32(i), np.float32(dvf.shape[2]))[:2]
        y, b = _split(maps[0, 0, 1] + maps[0, 1, 1] * np.float32(j), np.float32(dvf.shape[1]))[:2]
        z, c = _split(maps[0, 0, 2] + maps[0, 1, 2] * np.float32(k), np.float32(dvf.shape[0]))[:2]
        ct_x, ct_a, in_x = _source(0, i, _trilinear(dvf[:, :, :, 0], z, y, x, c, b, a), maps, ct.shape[2])
        ct_y, ct_b, in_y = _source(1, j, _trilinear(dvf[:, :, :, 1], z, y, x, c, b, a), maps, ct.shape[1])
        ct_z, ct_c, in_z = _source(2, k, _trilinear(dvf[:, :, :, 2], z, y, x, c, b, a), maps, ct.shape[0])
        out[k, j, i] = round(_trilinear(ct, ct_z, ct_y, ct_x, ct_c, ct_b, ct_a)) if in_x and in_y and in_z else AIR_HU


class CudaWarper(warp.Warper):
    """The CT stays on the GPU. Volumes come back in pinned buffers, each reused only once nothing refers to it."""

    def __init__(self, scan: Scan, dvf_grid: Grid, output: Grid) -> None:
        super().__init__(scan, dvf_grid, output)
        self._stream, self._staged = cuda.stream(), cuda.pinned_array((*dvf_grid.shape, 3), np.float32)
        self._on_gpu = [
            cuda.device_array(output.shape, np.int16),
            *map(cuda.to_device, (self._ct, self._staged, np.array(self._maps, np.float32))),
        ]
        self._free: list[Array] = [cuda.pinned_array(output.shape, np.int16) for _ in range(3)]

    def warp(self, dvf: Array, nearest: bool = False) -> Array:
        if nearest:
            return super().warp(dvf, nearest)
        depth, height, width = self.output.shape
        buffer = self._free.pop() if self._free else cuda.pinned_array(self.output.shape, np.int16)
        self._staged[:] = dvf
        self._on_gpu[2].copy_to_device(self._staged, self._stream)
        _warp[(-(-width // 32), -(-height // 4), depth), (32, 4, 1), self._stream](*self._on_gpu)
        self._on_gpu[0].copy_to_host(buffer, self._stream)
        self._stream.synchronize()
        lent = np.frombuffer(buffer.data, np.int16)
        weakref.finalize(lent, self._free.append, buffer)
        return lent.reshape(self.output.shape)
