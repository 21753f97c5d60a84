"""A patient's own link from skin to lungs, from the registered phases of their 4D-CT."""

import numpy as np

from tracker.geometry.grid import Array
from tracker.surface.skin import Skin

RIDGE_MM = 0.08


class OwnMotion:
    """Writes the skin's rise as a blend of the phases' rises, and blends their fields alike."""

    def __init__(self, skin: Skin, rises_mm: Array, dvfs: Array) -> None:
        self._shape = dvfs.shape[1:]
        self._rises = rises_mm.reshape(len(rises_mm), -1)
        self._dvfs = dvfs.reshape(len(dvfs), -1)
        weights = (skin.lift_per_rise * skin.normals[1] ** 2).ravel()
        weighted = self._rises * weights / weights.sum()
        self._blend = np.linalg.solve(weighted @ self._rises.T + RIDGE_MM**2 * np.eye(len(dvfs)), weighted).astype(
            np.float32
        )

    def explain(self, rise_mm: Array) -> tuple[Array, Array]:
        """The field of the blend, and the rise that is left over."""
        amounts = self._blend @ rise_mm.ravel()
        return (amounts @ self._dvfs).reshape(self._shape), rise_mm - (amounts @ self._rises).reshape(rise_mm.shape)
