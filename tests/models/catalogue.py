"""Which random-weight models there are, and what llama-server needs to serve each."""

from typing import NamedTuple

CAUSAL = "-c 8192"
LONG_CAUSAL = "-c 16384"
# A model that reads both ways, or that is read at many positions, needs its whole prompt in one micro-batch.
ONE_BATCH = "-c 8192 -b 8192 -ub 8192"


class TinyModel(NamedTuple):
    server_options: str
    has_projector: bool = False


TINY_MODELS = {
    "lfm2-d1": TinyModel(LONG_CAUSAL, has_projector=True),
    "lfm2-d1-omni": TinyModel(ONE_BATCH, has_projector=True),
    "granite-switch": TinyModel(LONG_CAUSAL),
    "lfm3-d1": TinyModel(ONE_BATCH, has_projector=True),
    "lfm3-d1-omni": TinyModel(ONE_BATCH, has_projector=True),
    "laya": TinyModel(ONE_BATCH),
    "kev": TinyModel(ONE_BATCH),
    "lev": TinyModel(CAUSAL),
    "clef": TinyModel(ONE_BATCH, has_projector=True),
    "nimble": TinyModel(CAUSAL),
    "openjev": TinyModel(CAUSAL, has_projector=True),
    "pplx-decider": TinyModel(CAUSAL, has_projector=True),
    "vllm-d3": TinyModel(ONE_BATCH, has_projector=True),
    "vllm-decision2": TinyModel(ONE_BATCH),
    "h2o-lightning": TinyModel(CAUSAL, has_projector=True),
    "openbmb-minicpm-ocr-jev": TinyModel(CAUSAL, has_projector=True),
    "smolvlm": TinyModel(CAUSAL, has_projector=True),
}
DECISION_FAMILIES = tuple(name for name in TINY_MODELS if name != "smolvlm")
TIMING_MODELS = {
    "lfm2-d1-350m": "lfm2-d1",
    "lfm2-d1-omni-350m": "lfm2-d1-omni",
    "laya-base": "laya",
    "lfm2-d1-3b": "lfm2-d1",
}


def llama_server_options(name: str) -> list[str]:
    """The context and batch sizes for a family, or for one of `TIMING_MODELS`."""
    if name == "laya-base":
        return ["-c", "2048", "-b", "2048", "-ub", "2048"]
    return TINY_MODELS[TIMING_MODELS.get(name, name)].server_options.split()
