"""A plain vision chat model, shaped like SmolVLM and Granite-Docling."""

import string
from pathlib import Path

from . import encoders
from .bpe import NEWLINE, SPACE
from .metadata_steps import writing
from .shape import Gains, Shape
from .upstream import Upstream, projector_path
from .vocabulary import Vocabulary, pruned_llama3_bpe
from .weights import Weights

SHAPE = Shape("aaa")
GAINS = Gains(attention_scores=3.0, attention=1.5, logits=3.0)
IMAGE_SIZE, PATCHES_MERGED_PER_SIDE = 512, 4
DOCUMENT_TAGS = ("doctag", "text", "title", "section_header_level_1", "picture", "otsl")
CONTROL_TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    *("<fake_token_around_image>", "<image>", "<end_of_utterance>"),
    *(f"<{slash}{tag}>" for tag in DOCUMENT_TAGS for slash in ("", "/")),
    *("<fcel>", "<ecel>", "<nl>"),
    *(f"<loc_{position}>" for position in range(0, 501, 50)),
]
CHAT_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m['role'] | capitalize }}"
    "{% if m['content'] is string %}{{ ': ' + m['content'] }}{% else %}"
    "{{ ':' if m['content'] and m['content'][0]['type'] == 'image' else ': ' }}"
    "{% for part in m['content'] %}{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endif %}"
    "{{ '<end_of_utterance>\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def write_tiny_smolvlm(upstream: Upstream, target: Path) -> None:
    vocabulary = _vocabulary(upstream)
    config = _config(vocabulary)
    with writing(upstream, target, "llama.LlamaModel", config, vocabulary) as weights:
        _add_text_model(weights, vocabulary)
    files = {"preprocessor_config.json": encoders.PIXEL_NORMALISATION | {"size": {"longest_edge": 2048}}}
    with writing(upstream, projector_path(target), "smolvlm.SmolVLMModel", config, files=files) as weights:
        # With weaker positions a flat image gives equal tokens, and the reply repeats one token.
        encoders.add_siglip(weights, IMAGE_SIZE, position_deviation=1.5)
        weights.linear("mm.model.fc", encoders.WIDTH * PATCHES_MERGED_PER_SIDE**2, SHAPE.width)


def _vocabulary(upstream: Upstream) -> Vocabulary:
    bpe = pruned_llama3_bpe(upstream)
    return Vocabulary(
        pre_tokenizer="smollm",
        used_tokens=CONTROL_TOKENS + bpe.tokens,
        merges=bpe.merges,
        control=CONTROL_TOKENS,
        filler_pattern="<|reserved_special_token_{}|>",
        token_by_role={"bos": "<|im_start|>", "eos": "<end_of_utterance>", "unk": "<|endoftext|>", "pad": "<|im_end|>"},
        add_bos=False,
        chat_template=CHAT_TEMPLATE,
    )


def _config(vocabulary: Vocabulary) -> dict:
    return {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "scale_factor": PATCHES_MERGED_PER_SIDE,
        "vision_config": encoders.SIGLIP_CONFIG | {"model_type": "idefics3_vision", "image_size": IMAGE_SIZE},
        "text_config": {
            **SHAPE.config(len(vocabulary.tokens)),
            "architectures": ["LlamaForCausalLM"],
            "head_dim": SHAPE.head_size,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e5,
        },
    }


def _add_text_model(weights: Weights, vocabulary: Vocabulary) -> None:
    width, score_gain = SHAPE.width, GAINS.attention_scores**0.5
    weights.matrix("token_embd.weight", (len(vocabulary.tokens), width), 1.0)
    for number in range(len(SHAPE.layers)):
        block = f"blk.{number}"
        weights.norm(f"{block}.attn_norm", width)
        weights.linear(f"{block}.attn_q", width, width, score_gain)
        weights.linear(f"{block}.attn_k", width, SHAPE.key_value_width, score_gain)
        weights.linear(f"{block}.attn_v", width, SHAPE.key_value_width)
        weights.linear(f"{block}.attn_output", width, width, GAINS.attention)
        weights.norm(f"{block}.ffn_norm", width)
        weights.gated_feed_forward(block, width, SHAPE.feed_forward_width, GAINS.feed_forward)
    weights.norm("output_norm", width)
    weights.linear("output", width, len(vocabulary.tokens), GAINS.logits)
    # Only ASCII tokens can win, so greedy decoding gives valid UTF-8.
    printable = {*string.printable, SPACE, NEWLINE}
    weights.tensors["output.weight"][[not set(token) <= printable for token in vocabulary.tokens]] = 0
