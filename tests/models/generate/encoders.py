"""The sizes of every tiny media encoder, and SigLIP, which several projectors see with."""

from .weights import Weights

WIDTH, HEADS, FEED_FORWARD_WIDTH, LAYERS, PATCH = 64, 2, 128, 2, 16
ENCODER_CONFIG = {
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "intermediate_size": FEED_FORWARD_WIDTH,
    "num_hidden_layers": LAYERS,
}
SIGLIP_CONFIG = ENCODER_CONFIG | {"patch_size": PATCH, "layer_norm_eps": 1e-6}
PIXEL_NORMALISATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def add_patch_kernel(weights: Weights, name: str, gain: float = 2.0) -> None:
    weights.normal(name, (WIDTH, 3, PATCH, PATCH), gain / (3 * PATCH * PATCH) ** 0.5)


def add_biased_attention(weights: Weights, block: str) -> None:
    for part in ("q", "k", "v", "out"):
        weights.linear(f"{block}.attn_{part}", WIDTH, WIDTH, bias=True)


def add_siglip(weights: Weights, image_size: int, position_deviation: float) -> None:
    add_patch_kernel(weights, "v.patch_embd.weight")
    weights.normal("v.patch_embd.bias", (WIDTH,), weights.bias_deviation)
    weights.normal("v.position_embd.weight", ((image_size // PATCH) ** 2, WIDTH), position_deviation)
    for number in range(LAYERS):
        block = f"v.blk.{number}"
        add_biased_attention(weights, block)
        weights.norm(f"{block}.ln1", WIDTH, bias=True)
        weights.norm(f"{block}.ln2", WIDTH, bias=True)
        weights.linear(f"{block}.ffn_up", WIDTH, FEED_FORWARD_WIDTH, bias=True)
        weights.linear(f"{block}.ffn_down", FEED_FORWARD_WIDTH, WIDTH, bias=True)
    weights.norm("v.post_ln", WIDTH, bias=True)
