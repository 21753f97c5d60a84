"""Hold the gate when an organ comes too close to where the beam is aimed."""

import numpy as np

from tracker.errors import UndertowError
from tracker.geometry.grid import Array, Grid
from tracker.geometry.sampling import solve_inverse
from tracker.patient.case import Manifest


class KeepOut:
    """Follows the part of each organ's surface that faces the gated targets' planned positions."""

    def __init__(self, manifest: Manifest, margins_mm: dict[str, float], grid: Grid) -> None:
        organs, names = {organ.name: organ for organ in manifest.organs}, [target.name for target in manifest.targets]
        if unknown := set(margins_mm) - set(organs):
            raise UndertowError(
                f"The case has no organ {unknown.pop()!r} to keep out. It has: {', '.join(organs) or 'none'}."
            )
        rows = [
            (point, names.index(name), margin) for name, margin in margins_mm.items() for point in organs[name].edge_mm
        ]
        self._grid, self._aims_mm = grid, np.array([target.position_mm for target in manifest.targets if target.gated])
        self._edges_mm, self._owners, self._margins_mm = (np.array([row[n] for row in rows]) for n in range(3))

    def breached(self, dvf: Array, path_mm: Array, radii_mm: Array) -> bool:
        """`path_mm` and `radii_mm` are those of all targets; an edge is forecast to move as its organ's centre does."""
        if not len(self._owners):
            return False
        edges_mm = solve_inverse(dvf, self._grid, self._edges_mm)[0] + (path_mm - path_mm[0])[:, self._owners]
        nearest_mm = np.linalg.norm(edges_mm[:, :, None] - self._aims_mm, axis=-1).min(axis=(0, 2))
        return not np.all(nearest_mm - radii_mm[self._owners] >= self._margins_mm)
