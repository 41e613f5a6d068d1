"""What each family on Qwen3.5 adds to it: a head, temperatures or labels."""

import numpy as np

from .bpe import SPACE
from .checkpoint import Checkpoint
from .qwen35 import LOGIT_GAIN, WIDTH, qwen35
from .tokenizer_files import single_token_codes
from .upstream import Upstream
from .weights import Weights

CLEF_WIDTH, CLEF_FEED_FORWARD_WIDTH, CLEF_ROUTING_LAYERS, CLEF_JOINT_LAYERS = 32, 64, 2, 2


def openjev(upstream: Upstream, weights: Weights) -> Checkpoint:
    return qwen35(upstream, weights, "qwen.OpenJevModel", output="own", vision_converter="qwen3vl.Qwen3VLVisionModel")


def nimble(upstream: Upstream, weights: Weights) -> Checkpoint:
    return qwen35(upstream, weights, "lev.NimbleModel", output="own")


def kev(upstream: Upstream, weights: Weights) -> Checkpoint:
    checkpoint = qwen35(upstream, weights, "lev.KevModel", output="tied")
    # The output must not be as wide as the model, or reading rows at the wrong width would go unseen.
    pointer_width = 48
    weights.norm("output_norm", WIDTH)
    weights.linear("cls.output", WIDTH, 2 * pointer_width, LOGIT_GAIN, bias=True)
    # The converter takes these from a file that it loads with torch.
    head = dict.fromkeys(("q.weight", "q.bias", "k.weight", "k.bias"), np.empty(pointer_width))
    upstream.torch.load.return_value = {"head": head, "head_dim": pointer_width, "temperature": 1.3172}
    return checkpoint


def lev(upstream: Upstream, weights: Weights) -> Checkpoint:
    checkpoint = qwen35(upstream, weights, "lev.LevModel", output="tied")
    # "score:A:mid" is left out, so that it falls back to "score:A". The converter drops mode B.
    temperatures = {
        "choice:A": 1.21,
        "choice:A:small": 0.72,
        "choice:A:mid": 0.58,
        "choice:A:large": 0.46,
        "score:A": 0.87,
        "score:A:small": 1.13,
        "noul:A": 0.66,
        "choice:B": 2.0,
    }
    checkpoint.files["calibration.json"] = {"temperatures": temperatures}
    return checkpoint


def pplx_decider(upstream: Upstream, weights: Weights) -> Checkpoint:
    text, vision = "pplx_decider.PplxDeciderModel", "pplx_decider.PplxDeciderVisionModel"
    checkpoint = qwen35(upstream, weights, text, output="labels only", vision_converter=vision)
    checkpoint.config["decision"] = {"temperature": 1.1437}
    return checkpoint


def vllm_d3(upstream: Upstream, weights: Weights) -> Checkpoint:
    text, vision = "vllm_d3.VllmD3Model", "vllm_d3.VllmD3VisionModel"
    checkpoint = qwen35(upstream, weights, text, output="labels only", vision_converter=vision)
    checkpoint.config["decision"] = {
        "prompt": "d3",
        "attention_mode": "noncausal_full_attention",
        "pooling": "last",
        "temperature": 0.9125,
    }
    return checkpoint


def h2o_lightning(upstream: Upstream, weights: Weights) -> Checkpoint:
    text, vision = "h2o_lightning.H2OLightningModel", "h2o_lightning.H2OLightningVisionModel"
    checkpoint = qwen35(upstream, weights, text, output="tied", vision_converter=vision, predicts_ahead=True)
    # The real system prompt and labels come with the real weights, so these are stand-ins.
    checkpoint.files["serve_config.json"] = {
        "prompt": {
            "system": "You read a record and answer one question about it. Reply with the label of one option.",
            "prefill": "Answer:",
            "max_state_tokens": 32000,
        },
        "labels": single_token_codes(checkpoint.tokenizer.tokens, SPACE),
        "temperature": {"choice": 0.8, "noul": 1.25, "score": 1.1},
        "image": {"temperature": 1.4},
    }
    return checkpoint


def minicpm_ocr_jev(upstream: Upstream, weights: Weights) -> Checkpoint:
    text, vision = "qwen.MiniCPMOCRSeqClsModel", "qwen3vl.MiniCPMOCRSeqClsVisionModel"
    checkpoint = qwen35(upstream, weights, text, output="tied", vision_converter=vision)
    weights.norm("output_norm", WIDTH)
    weights.linear("cls.output", WIDTH, 2, 0.7 * LOGIT_GAIN)
    return checkpoint


def clef(upstream: Upstream, weights: Weights) -> Checkpoint:
    checkpoint = qwen35(upstream, weights, "clef.ClefModel", output="own", vision_converter="clef.ClefVisionModel")
    checkpoint.config["decision"] = {"routing_layers": CLEF_ROUTING_LAYERS, "layers": CLEF_JOINT_LAYERS, "heads": 2}
    for number in range(CLEF_ROUTING_LAYERS + CLEF_JOINT_LAYERS):
        _add_clef_block(upstream, weights, number)
    weights.norm("decision.hidden_norm", WIDTH, bias=True)
    for part in ("option_summary", "field", "option"):
        weights.norm(f"decision.{part}_norm", CLEF_WIDTH, bias=True)
    # A mean over a span is small, and the options' projections make up for it.
    gains = {"memory": 1, "question": 2, "option_question": 1, "option_context": 4, "option_lexical": 8, "global": 2}
    for part, gain in gains.items():
        weights.linear(f"decision.proj_{part}", WIDTH, CLEF_WIDTH, gain)
    weights.normal("token_types.weight", (3, CLEF_WIDTH), 1.5)
    weights.linear("decision.scorer", 4 * CLEF_WIDTH, CLEF_WIDTH, bias=True)
    weights.linear("decision.scorer_out", CLEF_WIDTH, 1, 4.0, bias=True)
    prior_scale, joint_scale, gate = 5.5, 12.0, 0.62
    weights.tensors["decision.scales"] = np.float32([prior_scale, joint_scale, gate])
    return checkpoint


def _add_clef_block(upstream: Upstream, weights: Weights, number: int) -> None:
    def name(kind: str) -> str:
        return upstream.tensor_name(f"DEC_{kind}", number)

    routes = number < CLEF_ROUTING_LAYERS
    for attention in ["CROSS_ATTN"] if routes else ["ATTN", "CROSS_ATTN"]:
        weights.norm(name(f"{attention}_NORM"), CLEF_WIDTH, bias=True)
        for part, gain in {"Q": 1.3, "K": 1.3, "V": 0.8, "OUT": 0.8}.items():
            weights.linear(name(f"{attention}_{part}"), CLEF_WIDTH, CLEF_WIDTH, gain, bias=True)
    if routes:
        weights.norm(name("CROSS_ATTN_NORM_KV"), CLEF_WIDTH, bias=True)
    weights.norm(name("FFN_NORM"), CLEF_WIDTH, bias=True)
    weights.linear(name("FFN_UP"), CLEF_WIDTH, CLEF_FEED_FORWARD_WIDTH, bias=True)
    weights.linear(name("FFN_DOWN"), CLEF_FEED_FORWARD_WIDTH, CLEF_WIDTH, 0.5, bias=True)
