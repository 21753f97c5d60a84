"""Time the frame step itself on each engine, and check each against the first."""

import time
from collections.abc import Iterable

import msgspec
import numpy as np

from bench.timing import Spread
from engines.engine import Engine, full_name
from tracker.frame import FrameStep
from tracker.geometry.grid import Array, Grid, vector
from tracker.motion.warp import Warper
from tracker.patient.case import Case
from tracker.patient.scan import Scan
from tracker.settings import Settings
from tracker.stream.wire import Cloud

PAPER_SHAPE = (96, 256, 256)
PAPER_SPACING_MM = (1.16, 1.16, 2.5)


class FrameTimes(msgspec.Struct, frozen=True):
    method: str
    target: Spread | None  # From a cloud in host memory to the targets,
    volume: Spread  # and to the volume in host memory.
    off_mm: float | None = None  # The largest difference from the first engine's DVF,
    off_hu: float | None = None  # and from the CPU's warp of its own DVF, at the 99.99th percentile.


def on_grid(case: Case, name: str) -> Case:
    """The case with the `default`, the `paper`'s or the CT's `native` output grid."""
    half_mm = (np.array(PAPER_SHAPE[::-1]) - 1) * PAPER_SPACING_MM / 2
    paper = Grid(PAPER_SHAPE, vector(case.manifest.anatomy_grid.centre_mm - half_mm), PAPER_SPACING_MM)
    grid = {"default": case.manifest.output_grid, "paper": paper, "native": case.manifest.ct_grid}[name]
    return Case(msgspec.structs.replace(case.manifest, output_grid=grid), case.arrays)


def time_engines(case: Case, engines: Iterable[Engine], clouds: list[Array], frames: int) -> list[FrameTimes]:
    rows, first = [], None
    for engine in engines:
        step, targets_ms, volumes_ms = FrameStep(case, engine, Settings(baseline="ct")), [], []
        step.warm_up()
        for n in range(-20, frames):
            cloud, began = Cloud(clouds[n % len(clouds)]), time.perf_counter()
            frame = step(cloud)
            targets_ms.append((time.perf_counter() - began) * 1000)
            step.volume(frame)
            volumes_ms.append((time.perf_counter() - began) * 1000)
        frame = step(Cloud(clouds[len(clouds) // 2]))
        first = frame.dvf if first is None else first
        on_cpu = Warper(
            Scan(case.arrays["ct"], case.manifest.ct_grid), step.model.grid, case.manifest.output_grid
        ).warp(frame.dvf)
        off_mm, off_hu = (
            np.linalg.norm(frame.dvf - first, axis=-1).max(),
            np.percentile(np.abs(step.volume(frame) - on_cpu), 99.99),
        )
        rows.append(
            FrameTimes(
                full_name(engine), Spread.of(targets_ms[20:]), Spread.of(volumes_ms[20:]), float(off_mm), float(off_hu)
            )
        )
    return rows
