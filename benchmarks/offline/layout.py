"""The names of a kit's archives, models and steps. An archive is unpacked into a directory of the same name."""

from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]

PYTHON = "python"
GATEWAY_PACKAGES = "gateway-packages"
WORKER_PACKAGES = "worker-packages"
LLAMA_BINDING = "llama-binding"
MODELS = "models"
LLAMA_SOURCE = "llama-source"
LLAMA_BUILD = "llama-build"

ARCHIVES = (PYTHON, GATEWAY_PACKAGES, WORKER_PACKAGES, LLAMA_BINDING, MODELS, LLAMA_SOURCE, LLAMA_BUILD)
# In LLAMA_SOURCE: the headers that a minimal CUDA toolkit lacks.
CUDA_HEADERS = "cuda-headers"
MEASUREMENT_STEPS = ("latency", "throughput", "memory", "kill")
TINY_MODEL = "lfm2-d1"
TIMING_MODEL = "lfm2-d1-3b"
