"""The baselines that use SimpleITK."""

import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from bench.frames import PAPER_SHAPE, PAPER_SPACING_MM, FrameTimes
from bench.timing import timed
from bench.yardstick import itk_transform, itk_warp
from engines.check import probe
from engines.model import load_model
from engines.onnx_runtime import OnnxEngine
from tracker.geometry.grid import Grid
from tracker.motion.warp import Warper
from tracker.patient.case import Case
from tracker.patient.itk_images import itk_image
from tracker.patient.scan import Scan


def time_onnx_with_itk(repeats: int) -> FrameTimes:
    from bench.eager import DESIGN
    from export.onnx_export import write_model
    from training.cascade import build

    grid, (reference, mask) = Grid(PAPER_SHAPE, (0, 0, 0), PAPER_SPACING_MM), probe(DESIGN)
    with tempfile.TemporaryDirectory() as scratch:
        write_model(build(DESIGN).state_dict(), DESIGN, "nothing", Path(scratch, "model"))
        predict = OnnxEngine(load_model(Path(scratch, "model"))).load(reference)
    image = itk_image((reference[0] * 1500 - 1000).astype(np.int16), grid)
    return FrameTimes(
        "paper, ONNX Runtime and SimpleITK",
        None,
        timed(lambda: itk_warp(image, itk_transform(predict(mask), grid), grid), repeats),
    )


def compare_warps(case: Case) -> dict[str, float]:
    """Both warp the case's CT, resampled to its output grid, through the same coarse field."""
    grid = case.manifest.output_grid
    coarse = grid.covered_by((32, 32, 48))
    dvf = (4 * np.sin(coarse.points() / 60)).astype(np.float32)
    scan = Scan(Warper(Scan(case.arrays["ct"], case.manifest.ct_grid), coarse, grid).warp(0 * dvf), grid)
    warper, image, transform = Warper(scan, coarse, grid), itk_image(scan.hu, grid), itk_transform(dvf, coarse)
    off = np.abs(warper.warp(dvf) - sitk.GetArrayFromImage(itk_warp(image, transform, grid)))
    return {
        "ours_ms": timed(lambda: warper.warp(dvf), 40).p50_ms,
        "simpleitk_ms": timed(lambda: itk_warp(image, transform, grid), 5).p50_ms,
        "voxels_over_1_hu": int((off > 1).sum()),
    }
