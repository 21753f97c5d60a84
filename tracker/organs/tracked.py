"""A case's organs: from the structures where they are drawn, else from the network."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from engines.organ_model import OrganModel
from tracker.geometry.grid import Array, vector
from tracker.organs import labels, segment
from tracker.organs.names import ORGANS
from tracker.patient.anatomy import Anatomy
from tracker.patient.case import Organ, Target
from tracker.patient.scan import Scan
from tracker.patient.structures import Structure

_EDGE_POINTS = 12


def find_organs(
    scan: Scan,
    anatomy: Anatomy,
    structures: list[Structure],
    mapping: dict[str, str],
    targets: list[Target],
    report: Callable[[str], None],
) -> tuple[list[Organ], Array]:
    """The organs, and their label map on the anatomy's grid."""
    grid, sources = anatomy.grid, {}
    masks = labels.from_structures(structures, grid, mapping)
    if len(masks) < len(ORGANS) and anatomy.has_lungs:
        model = OrganModel()
        unfit = set(segment.unfit(model)) - set(masks)
        automatic = {
            o: found.mask_on(grid)
            for o, found in segment.segment(scan, model, anatomy).items()
            if o not in {*masks, *unfit}
        }
        masks, sources = masks | automatic, dict.fromkeys(automatic, model.hash)
        report(
            f"Contoured automatically: {', '.join(automatic) or 'nothing'}."
            + f" Too unreliable to add: {', '.join(unfit)}." * bool(unfit)
        )
    label_map, organs = np.zeros(grid.shape, np.uint8), []
    for label, name in enumerate(ORGANS, 1):
        if name in masks and masks[name].any():
            label_map[masks[name]] = label
            box = ndimage.find_objects(masks[name].view(np.uint8))[0]
            mask, (origin, spacing) = masks[name][box], grid.part(box).frame
            edge = origin + np.argwhere(mask & ~ndimage.binary_erosion(mask))[:, ::-1] * spacing
            nearest = [
                edge[np.argsort(np.linalg.norm(edge - t.position_mm, axis=1))[: 4 * _EDGE_POINTS : 4]]
                for t in targets
                if t.gated
            ][:8]
            centre = vector(origin + np.argwhere(mask).mean(axis=0)[::-1] * spacing)
            organs.append(
                Organ(name, label, centre, [vector(point) for points in nearest for point in points], sources.get(name))
            )
    return organs, label_map
