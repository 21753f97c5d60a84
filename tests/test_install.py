"""What a user installs runs the demo, away from the checkout and without PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo(tmp_path, source):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", package], check=True)
    (tmp_path / "site" / "torch.py").write_text("raise ModuleNotFoundError('torch', name='torch')")
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}, "capture_output": True, "text": True}
    assert (
        str(tmp_path)
        in subprocess.run([sys.executable, "-c", "import engines; print(engines.__file__)"], **options).stdout
    )
    done = subprocess.run([tmp_path / "site" / "bin" / "undertow", "demo", "--seconds", "5", "--json"], **options)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["error_mm"] < result["no_motion_mm"] and 0 < result["duty_cycle"] < 1
    assert (
        'pip install ".[train]"'
        in subprocess.run([tmp_path / "site" / "bin" / "undertow", "train", "--out", "run"], **options).stderr
    )
