"""A random-weight model in another weight type, converted by llama.cpp's quantizer."""

import os
import subprocess
import sys
from pathlib import Path

from tests.models.cache import REPOSITORY, cached_model
from tests.models.catalogue import TIMING_MODELS
from tests.models.random_weights import timing_model, tiny_model

WEIGHT_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M")


def get_model_path(name: str, weight_type: str | None = None) -> Path:
    """Return a timing model or a family's tiny model, converted on first use if `weight_type` is not its own."""
    source, source_type = (timing_model(name), "Q8_0") if name in TIMING_MODELS else (tiny_model(name), "F32")
    if weight_type in (None, source_type):
        return source

    def write_model(target: Path) -> None:
        # The quantizer logs every tensor, and loading llama.cpp can initialize a GPU.
        command = [sys.executable, "-m", __name__, source, target, weight_type]
        result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise RuntimeError(f"Failed to convert {source} to {weight_type}: {result.stderr[-1000:]}")

    signature = f"{source.stat().st_size} {source.stat().st_mtime_ns}"
    return cached_model(f"converted/{name}.{weight_type}", write_model, code=[Path(__file__)], inputs=signature)


def quantize_model(source: str, target: str, weight_type: str) -> int:
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{'ALL' if weight_type == 'F32' else 'MOSTLY'}_{weight_type}")
    parameters.allow_requantize = True
    parameters.nthread = os.process_cpu_count()
    return llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), parameters)


if __name__ == "__main__":
    sys.exit(quantize_model(*sys.argv[1:]))
