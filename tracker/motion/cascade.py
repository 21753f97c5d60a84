"""From the skin's rise to a deformation field: the cascade, the patient's own 4D-CT, and rigid movement."""

import math
from typing import NamedTuple

import numpy as np

from engines.engine import Engine
from tracker.compute.team import columns, each, kernel, part, rows, total
from tracker.geometry.grid import Array, resample, resample_field
from tracker.motion.adaptation import OwnMotion
from tracker.motion.reference import model_grid, reference_channels
from tracker.patient.case import Case
from tracker.surface.mask import BodyMask
from tracker.surface.skin import Skin

_RADIANS = np.float32(math.pi / 180)
_ABSURD_MM = np.float32(1e6)
_Y, _Z = np.uint32(1), np.uint32(2)  # Unsigned, since checks for negative indices keep a loop from being vectorised.


class Fields(NamedTuple):
    phases: Array  # [phase, the flattened DVF]
    x_mm: Array  # Each axis's voxels, from the isocentre.
    y_mm: Array
    z_mm: Array
    lungs: Array  # [voxel, 3]: the z, y and x indices of a sample of them.


@part
def _movement(pose: Array) -> tuple[float, ...]:
    return pose[0], pose[1], pose[2], pose[3] * _RADIANS, pose[4] * _RADIANS, pose[5] * _RADIANS


@part
def _shift(movement: tuple[float, ...], x: float, y: float, z: float) -> tuple[float, float, float]:
    """As `Rigid.shifts_mm`."""
    along_x, along_y, along_z, pitch, yaw, roll = movement
    return along_x + yaw * z - roll * y, along_y + roll * x - pitch * z, along_z + pitch * y - yaw * x


@kernel
def add_phases(fields: Fields, amounts: Array, flat_dvf: Array) -> None:
    for phase in range(len(amounts)):
        amount = amounts[phase]
        for n in each(len(flat_dvf)):
            flat_dvf[n] += amount * fields.phases[phase, n]


@kernel
def add_rigid(fields: Fields, pose: Array, dvf: Array, broken: Array) -> None:
    """A DVF pulls from the planning CT, so it gains the opposite of the movement.

    `dvf` is [z, y, x × 3]. Rows that hold no usable numbers are marked in `broken`.
    """
    (depth, height, length), movement = dvf.shape, _movement(pose)
    for row in rows(depth * height):
        k, j, absurd = row // height, row % height, 0
        line, y_mm, z_mm = dvf[k, j], fields.y_mm[j], fields.z_mm[k]
        for i in columns(0, length // 3):
            x, y, z = _shift(movement, fields.x_mm[i], y_mm, z_mm)
            at = np.uint32(i) * np.uint32(3)
            x, y, z = line[at] - x, line[at + _Y] - y, line[at + _Z] - z
            line[at], line[at + _Y], line[at + _Z] = x, y, z
            absurd += 0 if abs(x) + abs(y) + abs(z) < _ABSURD_MM else 1
        if absurd:
            broken[k, j] = 1


@kernel
def find_depth(fields: Fields, pose: Array, dvf: Array, broken: Array, depth_mm: Array) -> None:
    """The depth of breath: how far the lungs have moved toward the feet, on average. NaN if any row is `broken`."""
    found, movement = 0.0, _movement(pose)
    for n in each(len(fields.lungs)):
        k, j, i = fields.lungs[n, 0], fields.lungs[n, 1], fields.lungs[n, 2]
        found += dvf[k, j, 3 * i + 2] + _shift(movement, fields.x_mm[i], fields.y_mm[j], fields.z_mm[k])[2]
    for k in rows(broken.shape[0]):
        for j in columns(0, broken.shape[1]):
            if broken[k, j]:
                found, broken[k, j] = math.nan, 0
    found = total(found)
    for _ in each(1):
        depth_mm[0] = found / len(fields.lungs)


class MotionModel:
    """What is computed once for a case and an engine."""

    def __init__(self, case: Case, skin: Skin, engine: Engine) -> None:
        anatomy = case.anatomy
        self.grid = model_grid(anatomy, engine.model.manifest.design)
        self.body = BodyMask(anatomy, skin, self.grid)
        self.predict = engine.load(reference_channels(anatomy, self.body))
        lungs = resample(anatomy.lungs if anatomy.has_lungs else anatomy.body, anatomy.grid, self.grid)
        sampled = np.argwhere(lungs > 0.5 * lungs.max())[:: max(int(lungs.sum()) // 1500, 1)]
        x, y, z = (
            (axis - at).astype(np.float32)
            for axis, at in zip(self.grid.axes(), case.manifest.isocenter_mm, strict=True)
        )
        rises, dvfs = np.zeros((0, *skin.usable.shape)), np.zeros(0, np.float32)
        if phases := case.manifest.phases:
            rises, dvfs = case.arrays["phase_rises"], resample_field(case.arrays["phase_dvfs"], phases.grid, self.grid)
        self.own = OwnMotion.of(skin, rises)
        self.fields = Fields(dvfs.reshape(len(rises), 3 * lungs.size), x, y, z, np.ascontiguousarray(sampled, np.int32))
