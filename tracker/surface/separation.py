"""Split the skin's motion into rigid movement, breathing, and what neither explains.

A lift of the whole body and a breath of the whole chest look much alike. So a few hypotheses on the size of each
are weighed by their evidence, and the simplest that fits wins.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from tracker.geometry.grid import Array, Vector, vector
from tracker.geometry.rigid import Rigid
from tracker.surface.fusion import Surface, waves
from tracker.surface.skin import Skin

_BREATH_SIZES = np.array([0.02, 0.12, 0.5, 2.0])  # In ordinary breaths.
_RIGID_SIZES = (0.02, 1.0, 5.0)  # In millimetres.
_MOVED_ODDS = -6.0  # The log prior odds of a movement. Real skin always misfits a little, so it takes firm evidence.
_DEGREES_PER_MM = 0.3
_PERSONAL_MM = 0.45  # How far a patient's ordinary breath is from any simulated one, per wave.
_SLIDING_MM = (0.3, 0.3, 0.8)  # How far skin slides in an ordinary breath, beyond the patterns.


@dataclass(frozen=True)
class Separated:
    rigid: Rigid
    rise_mm: Array  # [z, x] over the cells, without the rigid movement.
    breathing_mm: float  # RMS over the seen skin of what the known patterns explain,
    unexplained_mm: float  # and of what they do not.


class Separator:
    """`patterns` are [pattern, z, x] in millimetres per ordinary breath; `own` are those seen in this patient."""

    def __init__(self, skin: Skin, isocenter_mm: Vector, patterns: Array, own: Array, misfit_mm: float) -> None:
        self._usable = skin.usable
        normals = skin.normals[:, skin.usable].T
        centre = skin.points_mm.mean(axis=0) + (0, 80, 0)
        self._to_isocenter = isocenter_mm - centre
        self._rigid = np.hstack([normals, np.cross(skin.points_mm - centre, normals) * np.radians(_DEGREES_PER_MM)])
        doubt = 0.35 if len(own) else 1.0
        known = np.vstack([own, patterns * doubt])[:, skin.usable].T
        shapes, i, j = waves(skin, 5)
        self._known = known.shape[1]
        self._modes = np.hstack(
            [known, shapes / (1 + (i**2 + j**2) / 6), normals * _SLIDING_MM * doubt, self._rigid]
        ).astype(np.float32)
        sizes = _BREATH_SIZES[:, None]
        spreads = np.hstack(
            [
                sizes * np.ones(self._known),
                np.hypot(sizes * _PERSONAL_MM * doubt, misfit_mm) * np.ones(len(i)),
                sizes * np.ones(3),
            ]
        )
        self._precisions = spreads[:, None, :] ** -2 * np.eye(spreads.shape[1])
        self._log_spreads = np.log(spreads).sum(axis=1)
        # Movements that break left-right symmetry are easy to see, so they do not loosen the others.
        moves = np.array([(side, even, even, even, side, side) for side, even in product(_RIGID_SIZES, repeat=2)])
        self._rigid_precisions = moves[:, None, :] ** -2 * np.eye(6)
        self._rigid_odds = _MOVED_ODDS * (moves[:, :2] > _RIGID_SIZES[0]).sum(axis=1) - np.log(moves).sum(axis=1)

    def separate(self, surface: Surface) -> Separated:
        rise, seen = surface.rise_mm[self._usable], surface.seen[self._usable]
        weighted = self._modes.T * (seen / np.float32(0.2**2 + 3 * surface.noise_mm**2))
        normal, pull = (weighted @ self._modes).astype(np.float64), (weighted @ rise).astype(np.float64)

        # Solve for the breathing under each of its sizes, which leaves six unknowns for each size of movement.
        breathing_normal = normal[:-6, :-6] + self._precisions
        coupling = np.column_stack([normal[:-6, -6:], pull[:-6]])
        solved = np.linalg.solve(breathing_normal, coupling)
        taken = coupling.T @ solved
        rigid_normal = (normal[-6:, -6:] - taken[:, :6, :6])[:, None] + self._rigid_precisions
        rigid_pull = (pull[-6:] - taken[:, :6, 6])[:, None, :, None]
        moves = np.linalg.solve(rigid_normal, rigid_pull)
        evidence = (
            ((taken[:, 6, 6] - np.linalg.slogdet(breathing_normal)[1]) / 2 - self._log_spreads)[:, None]
            + ((moves * rigid_pull).sum(axis=(2, 3)) - np.linalg.slogdet(rigid_normal)[1]) / 2
            + self._rigid_odds
        )
        # Tempered, so that the estimate passes smoothly from one hypothesis to the next.
        belief = np.exp((evidence - evidence.max()) / 2)
        belief /= belief.sum()
        move = np.einsum("br,bri->i", belief, moves[..., 0])
        amounts = belief.sum(axis=1) @ (solved[:, : self._known, 6] - solved[:, : self._known, :6] @ move)

        rest = surface.rise_mm.copy()
        rest[self._usable] = flexible = rise - self._rigid @ move
        breathing = self._modes[:, : self._known] @ amounts
        turn = Rigid(rotation_deg=vector(move[3:] * _DEGREES_PER_MM))
        rigid = Rigid(vector(move[:3] + self._to_isocenter @ turn.turn()), turn.rotation_deg)
        count = max(int(seen.sum()), 1)
        return Separated(
            rigid,
            rest,
            float(np.sqrt(seen @ breathing**2 / count)),
            float(np.sqrt(seen @ (flexible - breathing) ** 2 / count)),
        )
