import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import msgspec
import numpy as np
import pytest

from bench.frames import time_engines
from bench.latency import Load, breath_of_clouds
from engines.check import check, probe
from engines.model import load_model
from engines.onnx_runtime import OnnxEngine
from export.torch_engine import TorchEngine
from tests import kit
from undertow.engine_choice import NAMES, has_gpu_driver, open_engine, try_engine


def test_precisions_agree_with_pytorch():
    model = load_model()
    reference, mask = probe(model.manifest.design)
    truth = TorchEngine(model).load(reference)(mask)
    assert np.abs(truth).max() > 5
    for engine, allowed_mm in (
        (OnnxEngine(model), 0.01),
        (OnnxEngine(model, precision="fp16"), 0.1),
        (TorchEngine(model, precision="fp16"), 0.1),
    ):
        assert (
            np.linalg.norm(engine.load(reference)(mask) - truth, axis=-1).max() < allowed_mm
            and check(engine)[0] < allowed_mm
        )


def test_still_skin_gives_no_motion_and_results_are_not_reused(engine):
    reference, mask = probe(engine.model.manifest.design)
    predict = engine.load(reference)
    first = predict(mask)
    assert not predict(reference[1]).any() and first.any()


def test_an_engine_with_wrong_outputs_is_refused():
    model = load_model()
    wrong = msgspec.structs.replace(model.manifest, expected_mm=[value + 0.02 for value in model.manifest.expected_mm])
    assert "from the stored one" in try_engine("onnx-cpu", replace(model, manifest=wrong)).problem


@pytest.mark.skipif(has_gpu_driver(), reason="this machine has a GPU")
@pytest.mark.parametrize("name", ["onnx-cuda", "tensorrt", "torch-cuda", "nonsense"])
def test_a_named_engine_never_falls_back(case_path, name):
    kit.undertow("serve", case_path, "--engine", name, fails="no engine" if name == "nonsense" else "no NVIDIA GPU")
    assert open_engine("auto", None).name == "onnx-cpu"


def test_doctor_lists_engines_and_notices_both_runtimes(tmp_path, monkeypatch):
    found = kit.undertow("doctor", "--json")
    assert (
        set(found["engines"]) == set(NAMES)
        and found["engines"]["onnx-cpu"]["works"]
        and found["engines"]["torch-cpu"]["works"]
    )
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    done = subprocess.run(
        [sys.executable, "-m", "undertow", "doctor"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "pip uninstall -y onnxruntime onnxruntime-gpu" in done.stdout


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="tensorrt-rtx is not installed")
def test_tensorrt_builds_the_shipped_model_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    plans = [Path(plan) for plan in kit.undertow("export", "--tensorrt", "--json")["plans"].values()]
    built = [plan.stat() for plan in plans]
    assert len(set(plans)) == 2 and all(stat.st_size > 300_000 for stat in built) and plans[0].is_relative_to(tmp_path)
    kit.undertow("export", "--tensorrt")
    assert [plan.stat().st_mtime_ns for plan in plans] == [stat.st_mtime_ns for stat in built]


KERNELS = """
import numpy as np
from tracker.cuda_kernels import CudaCellReader, CudaWarper
from tracker.geometry.grid import Grid
from tracker.motion.warp import Warper
from tracker.patient.scan import Scan
from tracker.simulation.thorax import make_thorax
from tracker.surface.cells import CellReader
from tracker.surface.skin import Skin

rng, skin = np.random.default_rng(0), Skin(make_thorax(0, 6.0)[0])
gpu, pose = CudaCellReader(skin), np.eye(4)
pose[:3, 3] = 1, 2, 3
for count in (500, 200):
    points = np.repeat(skin.points_mm[::9], 8, axis=0)[:count] + rng.normal(0, 2, (count, 3))
    points[::50] = np.nan
    ours, theirs = gpu.read(points, pose), CellReader(skin).read(points, pose)
    assert theirs.points.sum() > count / 2 and np.array_equal(ours.points, theirs.points)
    assert np.allclose(ours.rise_mm, theirs.rise_mm, atol=1e-3)

ct, output = Grid((9, 10, 11), (0, 0, 0), (1, 1.5, 2)), Grid((4, 5, 7), (1, 2, 3), (1.7, 2, 3))
scan, coarse = Scan(rng.integers(-900, 900, ct.shape, np.int16), ct), output.covered_by((3, 3, 4))
warper, fields = CudaWarper(scan, coarse, output), rng.normal(0, 1.5, (5, *coarse.shape, 3)).astype(np.float32)
for volume, dvf in zip([warper.warp(dvf)[:] for dvf in fields], fields):
    assert np.abs(volume - Warper(scan, coarse, output).warp(dvf)).max() <= 1
"""


def test_the_gpu_kernels_match_the_cpus_in_numbas_simulator():
    done = subprocess.run(
        [sys.executable, "-c", KERNELS], env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not has_gpu_driver(), reason="there is no NVIDIA GPU")
def test_gpu_engines_give_the_cpus_frame(case):
    engines = [trial.engine for name in NAMES if (trial := try_engine(name, load_model())).engine]
    assert any(engine.device == "cuda" for engine in engines)
    for engine, row in zip(
        engines, time_engines(case, engines, breath_of_clouds(case, Load(points=20_000)), 10), strict=True
    ):
        assert row.off_mm < (0.1 if engine.precision == "fp16" else 0.01) and row.off_hu <= 1
