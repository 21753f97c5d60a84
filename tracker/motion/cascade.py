"""From the skin's rise to a deformation field: the cascade, and the patient's own 4D-CT where there is one."""

import numpy as np

from engines.engine import Engine
from tracker.geometry.grid import Array, resample, resample_field
from tracker.geometry.rigid import Rigid
from tracker.motion.adaptation import OwnMotion
from tracker.motion.reference import model_grid, reference_channels
from tracker.patient.case import Case
from tracker.surface.mask import BodyMask
from tracker.surface.skin import Skin


class MotionModel:
    def __init__(self, case: Case, skin: Skin, engine: Engine) -> None:
        anatomy = case.anatomy
        self.grid = model_grid(anatomy, engine.model.manifest.design)
        self.body = BodyMask(anatomy, skin, self.grid)
        self._predict = engine.load(reference_channels(anatomy, self.body))
        self._mask = np.empty(self.grid.shape, np.float32)
        lungs = resample(anatomy.lungs if anatomy.has_lungs else anatomy.body, anatomy.grid, self.grid).ravel()
        self._lung_voxels = np.flatnonzero(lungs > 0.5 * lungs.max())[:: max(int(lungs.sum()) // 1500, 1)]
        self._offsets = [
            (axis - at).astype(np.float32)
            for axis, at in zip(self.grid.axes(), case.manifest.isocenter_mm, strict=True)
        ]
        self.own = None
        if phases := case.manifest.phases:
            self.own = OwnMotion(
                skin, case.arrays["phase_rises"], resample_field(case.arrays["phase_dvfs"], phases.grid, self.grid)
            )

    def deform(self, rise_mm: Array) -> tuple[Array, Array]:
        """The DVF, and the part of the rise that the patient's own 4D-CT did not account for."""
        if self.own is None:
            return self._predict(self.body.shares(rise_mm, self._mask)), rise_mm
        known, rest_mm = self.own.explain(rise_mm)
        known += self._predict(self.body.shares(rest_mm, self._mask))
        return known, rest_mm

    def depth_mm(self, dvf: Array) -> float:
        """The depth of breath: how far the lungs have moved toward the feet, on average."""
        return float(dvf.reshape(-1, 3)[self._lung_voxels, 2].mean())

    def add_rigid(self, dvf: Array, rigid: Rigid) -> None:
        """A DVF pulls from the planning CT, so it gains the opposite of the movement."""
        (x, y, z), turn = self._offsets, rigid.turn().astype(np.float32)
        in_plane = x[:, None] * turn[0] + y[:, None, None] * turn[1] + np.array(rigid.translation_mm, np.float32)
        dvf -= in_plane
        rows = dvf.reshape(len(z), -1, len(x) * 3)
        rows -= np.tile(z[:, None] * turn[2], len(x))[:, None]
