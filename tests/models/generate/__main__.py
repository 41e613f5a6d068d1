import argparse
from functools import partial
from pathlib import Path

from . import granite, laya, lfm, qwen3, qwen35_families, smolvlm
from .checkpoint import write_tiny
from .upstream import Upstream

TINY_CHECKPOINTS = {
    "laya": laya.tiny_laya,
    "kev": qwen35_families.kev,
    "lev": qwen35_families.lev,
    "clef": qwen35_families.clef,
    "nimble": qwen35_families.nimble,
    "openjev": qwen35_families.openjev,
    "pplx-decider": qwen35_families.pplx_decider,
    "vllm-d3": qwen35_families.vllm_d3,
    "vllm-decision2": qwen3.vllm_decision2,
    "h2o-lightning": qwen35_families.h2o_lightning,
    "openbmb-minicpm-ocr-jev": qwen35_families.minicpm_ocr_jev,
}
MODELS = {
    "lfm2-d1": lfm.write_tiny_d1,
    "lfm2-d1-omni": lfm.write_tiny_d1_omni,
    "lfm3-d1": partial(lfm.write_tiny_lfm3_d1, hears=False),
    "lfm3-d1-omni": partial(lfm.write_tiny_lfm3_d1, hears=True),
    "granite-switch": granite.write_tiny_switch,
    "smolvlm": smolvlm.write_tiny_smolvlm,
    **{name: partial(write_tiny, build=build) for name, build in TINY_CHECKPOINTS.items()},
    "lfm2-d1-350m": lfm.write_350m_d1,
    "lfm2-d1-3b": lfm.write_3b_d1,
    "lfm2-d1-omni-350m": lfm.write_350m_d1_omni,
    "laya-base": laya.write_laya_base,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Write random-weight models, and the projectors of the tiny ones.")
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source folder")
    parser.add_argument("folder", type=Path, help="where to write MODEL.gguf and MODEL.mmproj.gguf")
    parser.add_argument("models", nargs="+", choices=MODELS)
    arguments = parser.parse_args()
    upstream = Upstream(arguments.llama_cpp.resolve())
    for name in arguments.models:
        MODELS[name](upstream, arguments.folder / f"{name}.gguf")


if __name__ == "__main__":
    main()
