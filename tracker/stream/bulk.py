"""DVFs, volumes and masks: made after the state has gone out, on their own thread, and only when subscribed."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tracker.frame import Frame, FrameStep
from tracker.geometry.grid import Array, Grid
from tracker.stream.outlet import Outlet
from tracker.stream.wire import ArrayHeader, State, Topic, now_us


@dataclass(frozen=True)
class BulkJob:
    state: State
    frame: Frame
    topics: tuple[Topic, ...]


class BulkPublisher:
    def __init__(self, outlet: Outlet, step: FrameStep) -> None:
        self._outlet, self._budget_us = outlet, step.settings.budgets.volume_ms * 1000
        output = step.case.manifest.output_grid
        self._products: dict[Topic, tuple[Callable[[Frame], Array], Grid]] = {
            "dvf": (lambda frame: frame.dvf, step.model.grid),
            "volume": (step.volume, output),
            "mask": (step.mask, output),
        }

    def publish(self, job: BulkJob) -> None:
        state = job.state
        for topic in job.topics:
            if self._outlet.wanted(topic) and (topic == "dvf" or now_us() - state.t_capture_us < self._budget_us):
                make, grid = self._products[topic]
                values = make(job.frame)
                header = ArrayHeader(
                    run=state.run,
                    seq=state.seq,
                    frames=state.frames,
                    t_capture_us=state.t_capture_us,
                    dtype=values.dtype.name,  # type: ignore[arg-type]
                    shape=values.shape,
                    origin_mm=grid.origin_mm,
                    spacing_mm=grid.spacing_mm,
                )
                self._outlet.send([topic.encode(), msgspec.json.encode(header), values.data])
