"""The model files that tests and benchmarks use. Each is made on first use and kept under `.cache/models/`."""

from tests.models.altered import altered_model
from tests.models.catalogue import DECISION_FAMILIES, TIMING_MODELS, llama_server_options
from tests.models.published import flan_t5, smollm2
from tests.models.random_weights import timing_model, tiny_model, tiny_projector
from tests.models.source import llama_cpp_source

__all__ = [
    "DECISION_FAMILIES",
    "TIMING_MODELS",
    "altered_model",
    "flan_t5",
    "llama_cpp_source",
    "llama_server_options",
    "smollm2",
    "timing_model",
    "tiny_model",
    "tiny_projector",
]
