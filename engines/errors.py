"""The error that engines raise."""

SWAP_TO_GPU = 'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu[cuda,cudnn]"'


class EngineError(Exception):
    """A model or engine failure whose message names the cause and the remedy."""
