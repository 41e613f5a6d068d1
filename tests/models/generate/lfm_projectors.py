"""The image and audio encoders of the LFM models. Each writer is given its text model's configuration."""

from pathlib import Path

import numpy as np

from .encoders import (
    ENCODER_CONFIG,
    FEED_FORWARD_WIDTH,
    HEADS,
    LAYERS,
    PATCH,
    PIXEL_NORMALISATION,
    SIGLIP_CONFIG,
    WIDTH,
    add_biased_attention,
    add_patch_kernel,
    add_siglip,
)
from .metadata_steps import writing
from .upstream import Upstream
from .weights import Dimensions, Weights

MEL_BINS = 128
BICUBIC = 3  # as Pillow numbers it
FEED_FORWARD_AS_GIVEN = {"block_auto_adjust_ff_dim": False, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 32}
LFM2_PREPROCESSOR = PIXEL_NORMALISATION | {"resample": BICUBIC}
LFM3_PREPROCESSOR = LFM2_PREPROCESSOR | {"size": {"shortest_edge": 64 * 32 * 32, "longest_edge": 1024 * 32 * 32}}
LFM3_ENCODER = ENCODER_CONFIG | {"num_key_value_heads": 1, "norm_eps": 1e-5, "rope_parameters": {"rope_theta": 1e6}}
LFM3_VISION = {
    "downsample_factor": 2,
    "projector_hidden_act": "gelu",
    "projector_bias": True,
    "projector_layer_norm_eps": 1e-6,
    "vision_config": {
        **LFM3_ENCODER,
        "patch_size": PATCH,
        "temporal_patch_size": 2,
        "in_channels": 3,
        "conv_kernel_size": 3,
    },
}
LFM3_AUDIO = {
    "num_codebooks": 12,
    "codebook_size": 2017,
    "maskgit_schedule": [4, 4, 4],
    "interleaved_n_text": 6,
    "interleaved_n_audio": 12,
    "audio_encoder_config": {
        "num_mel_bins": MEL_BINS,
        "sliding_window": 32,
        "text_config": LFM3_ENCODER | FEED_FORWARD_AS_GIVEN,
    },
}


def write_for_d1(upstream: Upstream, target: Path, model_config: dict) -> None:
    config = model_config | {"vision_config": SIGLIP_CONFIG}
    files = {"preprocessor_config.json": LFM2_PREPROCESSOR}
    with writing(upstream, target, "lfm2.LFM2VLModel", config, files=files) as weights:
        _add_lfm2_vision(weights, _text_width(config))


def write_for_d1_omni(upstream: Upstream, target: Path, model_config: dict) -> None:
    audio = {
        "d_model": WIDTH,
        "n_heads": HEADS,
        "n_layers": LAYERS,
        "ff_expansion_factor": FEED_FORWARD_WIDTH // WIDTH,
        "feat_in": MEL_BINS,
    }
    config = model_config | {"vision_config": SIGLIP_CONFIG, "audio_config": audio}
    with writing(upstream, target, "lfm2.D1OmniMmprojModel", config) as weights:
        _add_lfm2_vision(weights, _text_width(config))
        _add_conformer(weights, _text_width(config))


def write_for_lfm3(upstream: Upstream, target: Path, model_config: dict) -> None:
    files = {"preprocessor_config.json": LFM3_PREPROCESSOR}
    with writing(upstream, target, "lfm3.LFM3VLMmprojModel", model_config | LFM3_VISION, files=files) as weights:
        _add_lfm3_vision(weights, _text_width(model_config))


def write_for_lfm3_omni(upstream: Upstream, target: Path, model_config: dict) -> None:
    config = model_config | LFM3_VISION | LFM3_AUDIO
    front_end = {
        **upstream.converter("lfm3.LFM3AudioMmprojModel")._feature_extractor,
        "feature_extractor_type": "Lfm3OmniFeatureExtractor",
    }
    files = {"preprocessor_config.json": LFM3_PREPROCESSOR | {"feature_extractor": front_end}}
    with writing(upstream, target, "lfm3.LFM3OmniMmprojModel", config, files=files) as weights:
        _add_lfm3_vision(weights, _text_width(config))
        _add_downsampler_and_adapter(weights, _text_width(config))
        _add_lfm3_blocks(weights, "a", ("conv_pw1", "conv_dw", "conv_pw2"), kernel=(3,))
        weights.norm("a.post_ln", WIDTH)


def _text_width(config: dict) -> int:
    return config["text_config"]["hidden_size"]


def _add_lfm2_vision(weights: Weights, text_width: int) -> None:
    add_siglip(weights, image_size=256, position_deviation=0.3)
    weights.linear("mm.1", 4 * WIDTH, FEED_FORWARD_WIDTH, bias=True)
    weights.linear("mm.2", FEED_FORWARD_WIDTH, text_width, 1.5, bias=True)


def _add_lfm3_vision(weights: Weights, text_width: int) -> None:
    add_patch_kernel(weights, "v.patch_embd.weight")
    add_patch_kernel(weights, "v.patch_embd.weight.1")
    weights.norm("v.embedding_norm", WIDTH)
    _add_lfm3_blocks(weights, "v", ("conv2d_in_proj", "conv2d_spatial", "conv2d_out_proj"), kernel=(1, 3, 3))
    weights.norm("mm.input_norm", WIDTH, bias=True)
    weights.linear("mm.0", 4 * WIDTH, FEED_FORWARD_WIDTH, bias=True)
    weights.linear("mm.2", FEED_FORWARD_WIDTH, text_width, 1.5, bias=True)


def _add_lfm3_blocks(weights: Weights, prefix: str, convolution_names: tuple[str, ...], kernel: Dimensions) -> None:
    """A convolution block, then an attention block with one key-value head."""
    first, second, head_size = f"{prefix}.blk.0", f"{prefix}.blk.1", WIDTH // HEADS
    into, convolution, out_of = convolution_names
    weights.linear(f"{first}.{into}", WIDTH, 3 * WIDTH)
    weights.normal(f"{first}.{convolution}.weight", (WIDTH, *kernel), np.prod(kernel) ** -0.5)
    weights.linear(f"{first}.{out_of}", WIDTH, WIDTH)
    for part, outputs in {"q": WIDTH, "k": head_size, "v": head_size, "out": WIDTH}.items():
        weights.linear(f"{second}.attn_{part}", WIDTH, outputs)
    weights.norm(f"{second}.attn_q_norm", head_size)
    weights.norm(f"{second}.attn_k_norm", head_size)
    for block in (first, second):
        weights.norm(f"{block}.ln1", WIDTH)
        weights.norm(f"{block}.ln2", WIDTH)
        weights.gated_feed_forward(block, WIDTH, FEED_FORWARD_WIDTH, 1.0)


def _add_downsampler_and_adapter(weights: Weights, text_width: int) -> None:
    """The two ends that both audio encoders have."""
    channels = 32
    spatial, pointwise = (1, 3, 3), (channels, 1, 1)
    for number, kernel in {0: spatial, 2: spatial, 3: pointwise, 5: spatial, 6: pointwise}.items():
        weights.normal(f"a.conv1d.{number}.weight", (channels, *kernel), 1.3 / np.prod(kernel) ** 0.5)
        weights.normal(f"a.conv1d.{number}.bias", (channels, 1, 1), weights.bias_deviation)
    weights.linear("a.pre_encode.out", channels * MEL_BINS // 8, WIDTH, bias=True)
    weights.norm("mm.a.mlp.0", WIDTH, bias=True)
    weights.linear("mm.a.mlp.1", WIDTH, FEED_FORWARD_WIDTH, bias=True)
    weights.linear("mm.a.mlp.3", FEED_FORWARD_WIDTH, text_width, 1.5, bias=True)


def _add_conformer(weights: Weights, text_width: int) -> None:
    _add_downsampler_and_adapter(weights, text_width)
    for number in range(LAYERS):
        block = f"a.blk.{number}"
        for name in ("ffn_norm", "ffn_norm_1", "ln1", "ln2", "norm_conv", "conv_norm"):
            weights.norm(f"{block}.{name}", WIDTH, bias=True)
        for suffix in ("", "_1"):
            weights.linear(f"{block}.ffn_up{suffix}", WIDTH, FEED_FORWARD_WIDTH, bias=True)
            weights.linear(f"{block}.ffn_down{suffix}", FEED_FORWARD_WIDTH, WIDTH, bias=True)
        add_biased_attention(weights, block)
        for part in ("u", "v"):
            weights.normal(f"{block}.pos_bias_{part}", (HEADS, WIDTH // HEADS), 0.2)
        weights.linear(f"{block}.linear_pos", 512, WIDTH)  # mtmd's table of positions is always this wide.
        weights.linear(f"{block}.conv_pw1", WIDTH, 2 * WIDTH, bias=True)
        weights.linear(f"{block}.conv_dw", 9, WIDTH, bias=True)
        weights.linear(f"{block}.conv_pw2", WIDTH, WIDTH, bias=True)
    weights.norm("mm.a.mlp.4", text_width, bias=True)
    weights.linear("mm.a.mlp.5", text_width, WIDTH, bias=True)
    weights.linear("mm.a.mlp.6", WIDTH, text_width, 0.5, bias=True)
