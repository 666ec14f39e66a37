"""Checking an ONNX model in a second runtime, OpenCV's dnn module.

OpenCV runs in a subprocess, `python -m stillhouse.export.portability DIRECTORY`, since it can crash
on a graph that it does not support.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from stillhouse.utils.errors import StillhouseError, TransientError

# Relative to the largest logit. Runtimes round differently, by a few of the 127 int8 steps.
LOGIT_TOLERANCE = 0.05
TIMEOUT_SECONDS = 600


def find_opencv_failure(
    content: bytes, images: np.ndarray, expected_logits: np.ndarray
) -> str | None:
    """Return why OpenCV does not reproduce `expected_logits`, or None if it does.

    Args:
        content: A serialized ONNX model.
        images: uint8 (N, H, W, C) at the model's input size.

    Raises:
        StillhouseError: If OpenCV cannot be imported or is killed. Neither is the model's fault.
    """
    with TemporaryDirectory() as directory:
        Path(directory, "model.onnx").write_bytes(content)
        np.save(Path(directory, "images.npy"), images)
        command = [sys.executable, "-Pm", __name__, directory]
        try:
            subprocess.run(command, capture_output=True, check=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return f"OpenCV did not finish it in {TIMEOUT_SECONDS} s"
        except subprocess.CalledProcessError as error:
            if error.returncode == -signal.SIGKILL:
                raise TransientError(
                    "The check in OpenCV was killed, as when memory runs out. Run again.",
                    reason="opencv_killed",
                ) from None
            error_lines = error.stderr.decode(errors="replace").strip("> \n").splitlines()
            cause = error_lines[-1][:200] if error_lines else f"exit status {error.returncode}"
            if error.returncode == os.EX_UNAVAILABLE:
                raise StillhouseError(
                    f"OpenCV, which checks fully quantized files, cannot be imported: {cause}. "
                    "Reinstall opencv-python-headless.",
                    reason="opencv_unavailable",
                ) from None
            return f"OpenCV cannot run it: {cause}"
        logits = np.load(Path(directory, "logits.npy"))
    if logits.shape != expected_logits.shape:
        return f"its logits in OpenCV have the shape {logits.shape}, not {expected_logits.shape}"
    max_difference = np.abs(logits - expected_logits).max()
    if not max_difference <= LOGIT_TOLERANCE * np.abs(expected_logits).max():  # also true for NaN
        return f"its logits in OpenCV differ from ONNX Runtime's by up to {max_difference:.3g}"
    return None


def _run_in_opencv(directory: Path) -> None:
    try:
        import cv2
    except ImportError as error:
        sys.stderr.write(f"{error}\n")
        sys.exit(os.EX_UNAVAILABLE)

    cv2.setNumThreads(1)
    network = cv2.dnn.readNetFromONNX(str(directory / "model.onnx"))
    network.setInput(cv2.Mat(np.load(directory / "images.npy"), wrap_channels=False))
    np.save(directory / "logits.npy", network.forward())


if __name__ == "__main__":
    _run_in_opencv(Path(sys.argv[1]))
