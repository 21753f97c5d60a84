"""A training run, from its settings to its last stage."""

import hashlib
import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from engines.model import WEIGHTS, Design, Model
from tracker.errors import UndertowError
from tracker.files import staged
from tracker.geometry.grid import Grid
from tracker.patient.anatomy import Anatomy
from training import cache, examples
from training.cascade import build
from training.checkpoint import CHECKPOINT, RUN_VERSION, Checkpoint, Progress
from training.dataset import Patients
from training.objectives import Objective
from training.presets import Stage
from training.trainer import Trainer

_SETTINGS = "settings.json"
_FIRST_SEED = 1_000_000  # Seeds below this are left for the demo, tests and evaluation.


class Settings(msgspec.Struct, frozen=True):
    design: Design
    stages: tuple[Stage, ...]
    simulated: int
    inhale_only: bool = False


def _claim(run: Path, identity: object) -> None:
    """Start a run in an empty folder, or check that this is the same run again."""
    text = msgspec.json.format(msgspec.json.encode(identity))
    if (run / _SETTINGS).exists():
        if (run / _SETTINGS).read_bytes() != text:
            raise UndertowError(
                f"{run} holds a run with other settings or data. Repeat its command to resume it, or choose another --out."
            )
    elif run.exists() and any(run.iterdir()):
        raise UndertowError(f"{run} is not empty and holds no run. Choose another --out.")
    else:
        with staged(run / _SETTINGS) as draft:
            draft.write_bytes(text)


def _simulated_jobs(run: Path, count: int) -> tuple[list[cache.Job], list[cache.Job]]:
    seeds = range(_FIRST_SEED, _FIRST_SEED + count + -(-count // 20))
    jobs = [
        cache.Job(run / "cache" / f"simulated-{seed}.safetensors", partial(examples.simulate, seed=seed))
        for seed in seeds
    ]
    return jobs[:count], jobs[count:]


def train(
    run: Path,
    settings: Settings,
    anatomies: list[Anatomy],
    scans: tuple[list[cache.Job], list[cache.Job]],
    report: Callable[[str], None],
    start: Model | None = None,
    vgg: Path | None = None,
) -> None:
    """Train, or resume. `scans` are the real 4D-CTs to train and to validate on."""
    device = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else torch.device("cpu")
    )
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    report = report if rank == 0 else lambda _: None
    spacing_mm = examples.anatomy_spacing_mm(settings.design)
    anatomies = [a.on(Grid.spanning(a.grid.origin_mm, a.grid.end_mm, spacing_mm)) for a in anatomies]
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if ranks > 1:
        dist.init_process_group(timeout=timedelta(hours=24))  # Ranks wait here while others register their scans.
    try:
        if rank == 0:
            hashes = [hashlib.sha256(anatomy.body.round().tobytes()).hexdigest()[:12] for anatomy in anatomies]
            names = [[job.file.name for job in jobs] for jobs in scans]
            _claim(run, {"settings": settings, "anatomies": hashes, "scans": names, "start": start and start.hash})
        _wait_for_all()
        simulated = _simulated_jobs(run, settings.simulated)
        training, validation = simulated[0] + scans[0], scans[1] or simulated[1]
        cache.fill((training + validation)[rank::ranks], settings.design, anatomies, report)
        _wait_for_all()

        torch.manual_seed(0)
        cascade = build(settings.design).to(device)
        if (run / CHECKPOINT).exists():
            state = Checkpoint.load(run)
            report(f"resuming after epoch {len(state.progress.history)}")
        else:
            weights = load_file(start.folder / WEIGHTS) if start else cascade.state_dict()
            sources = f"{settings.simulated} simulated patients ({len(anatomies)} real anatomies), {len(scans[0])} real 4D-CTs"
            sources += f"; before that, {start.manifest.trained_on}" if start else ""
            state = Checkpoint(Progress(RUN_VERSION, settings.design, sources, len(settings.stages)), weights, weights)
        cascade.load_state_dict(state.weights)
        _wait_for_all()
        patients = (
            Patients([job.file for job in jobs], device, settings.inhale_only) for jobs in (training, validation)
        )
        trainer = Trainer(run, state, next(patients), next(patients), report)
        for stage in settings.stages[state.progress.finished_stages :]:
            trainer.train_stage(Objective(cascade, stage.part, vgg).to(device), stage)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _wait_for_all() -> None:
    if dist.is_initialized():
        dist.barrier()
