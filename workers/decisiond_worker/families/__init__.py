"""Model families: each converts a request to token prompts, and the model's outputs to probabilities."""

from decisiond_worker.errors import ModelError
from decisiond_worker.families.base import Family
from decisiond_worker.families.clef import Clef
from decisiond_worker.families.decision import DecisionFamily
from decisiond_worker.families.encoder_decoder import EncoderDecoder
from decisiond_worker.families.granite_switch import GraniteSwitch
from decisiond_worker.families.h2o_lightning import H2oLightning
from decisiond_worker.families.instruct import Instruct
from decisiond_worker.families.kev import Kev
from decisiond_worker.families.laya import Laya
from decisiond_worker.families.lev import Lev
from decisiond_worker.families.lfm2_d1 import Lfm2D1
from decisiond_worker.families.lfm2_d1_omni import Lfm2D1Omni
from decisiond_worker.families.lfm3_d1 import Lfm3D1, Lfm3D1Omni
from decisiond_worker.families.minicpm_ocr import MinicpmOcr
from decisiond_worker.families.nimble import Nimble
from decisiond_worker.families.openjev import OpenJev
from decisiond_worker.families.pplx_decider import PplxDecider
from decisiond_worker.families.vllm_d3 import VllmD3
from decisiond_worker.families.vllm_decision2 import VllmDecision2
from decisiond_worker.runners.model_file import ModelFile

DECISION_FAMILIES: dict[str, type[DecisionFamily]] = {
    family.name: family
    for family in (
        Clef,
        GraniteSwitch,
        H2oLightning,
        Kev,
        Laya,
        Lev,
        Lfm2D1,
        Lfm2D1Omni,
        Lfm3D1,
        Lfm3D1Omni,
        MinicpmOcr,
        Nimble,
        OpenJev,
        PplxDecider,
        VllmD3,
        VllmDecision2,
    )
}
"""The registry, keyed by the GGUF metadata value `<architecture>.decision.type`."""


def select_family(model: ModelFile) -> type[Family]:
    decision_type = model.metadata.get(f"{model.metadata['general.architecture']}.decision.type")
    if decision_type is None:
        return EncoderDecoder if model.has_encoder else Instruct
    if decision_type not in DECISION_FAMILIES:
        names = ", ".join(sorted(DECISION_FAMILIES))
        raise ModelError(
            f"this file is of the decision family {decision_type!r}, and the supported families are: {names}"
        )
    return DECISION_FAMILIES[decision_type]
