"""The demo's converter, tested by loading its output in llama.cpp."""

import ctypes
import json
import resource
import subprocess
import sys

import llama_cpp
import numpy as np
import pytest
import safetensors.numpy
from sentencepiece import SentencePieceProcessor

from decisiond.sources.demo import SMOLLM2
from tests.models import flan_t5
from tests.models.cache import REPOSITORY
from tests.models.published import flan_t5_checkpoint


@pytest.fixture(scope="module")
def model():
    llama_cpp.llama_backend_init()
    parameters = llama_cpp.llama_model_default_params()
    parameters.n_gpu_layers = 0
    loaded = llama_cpp.llama_model_load_from_file(bytes(flan_t5("small")), parameters)
    assert loaded
    yield loaded
    llama_cpp.llama_model_free(loaded)


@pytest.fixture(scope="module")
def sentencepiece():
    return SentencePieceProcessor(model_file=str(flan_t5_checkpoint("small") / "spiece.model"))


@pytest.fixture
def checkpoint(tmp_path):
    return link_checkpoint(flan_t5_checkpoint("small"), tmp_path / "checkpoint")


def link_checkpoint(original, directory):
    """Create a directory of symbolic links to the files of `original`."""
    directory.mkdir()
    for file in original.iterdir():
        (directory / file.name).symlink_to(file)
    return directory


def tokenize(model, text, *, add_special=False, parse_special=False):
    encoded = text.encode()
    tokens = (llama_cpp.llama_token * (len(encoded) + 2))()
    vocabulary = llama_cpp.llama_model_get_vocab(model)
    count = llama_cpp.llama_tokenize(vocabulary, encoded, len(encoded), tokens, len(tokens), add_special, parse_special)
    return tokens[:count]


def run_pass(function, context, tokens):
    array = (llama_cpp.llama_token * len(tokens))(*tokens)
    assert function(context, llama_cpp.llama_batch_get_one(array, len(tokens))) == 0


def generate_greedy(model, prompt, max_tokens=16):
    parameters = llama_cpp.llama_context_default_params()
    parameters.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    parameters.n_threads = parameters.n_threads_batch = 1
    context = llama_cpp.llama_init_from_model(model, parameters)
    vocabulary = llama_cpp.llama_model_get_vocab(model)
    try:
        run_pass(llama_cpp.llama_encode, context, tokenize(model, prompt, add_special=True))
        tokens = [llama_cpp.llama_model_decoder_start_token(model)]
        while len(tokens) <= max_tokens and tokens[-1] != llama_cpp.llama_vocab_eos(vocabulary):
            run_pass(llama_cpp.llama_decode, context, tokens[-1:])
            logits = llama_cpp.llama_get_logits_ith(context, -1)
            tokens.append(int(np.argmax(logits[: llama_cpp.llama_vocab_n_tokens(vocabulary)])))
        return tokens
    finally:
        llama_cpp.llama_free(context)


def run_converter(*arguments, **options):
    command = [sys.executable, "-m", "decisiond_worker.convert", *arguments]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, **options)


def assert_rejected(checkpoint, directory, reason, **options):
    directory.mkdir()
    result = run_converter(checkpoint, directory / "model.gguf", **options)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert reason in line
    assert list(directory.iterdir()) == []


def replace_file(path, content):
    # Writing through the link would damage the downloaded checkpoint.
    path.unlink()
    path.write_bytes(content)


@pytest.mark.parametrize(
    "text",
    [
        "My order #48213 hasn't arrived, and I paid $129.99 on 3 March!",
        "  Spaces   and\ttabs,\n\nblank lines\r\nand a trailing space ",
        "Café déjà vu in Köln: ﬁne, ＦＵＬＬ width, ½ price…",
        '{"braces": "<unknown>"} 你好 🙂🙂 done',
        "<pad> </s> <unk> <extra_id_0> <extra_id_99> <unused_32100>",
        "",
    ],
)
def test_tokens_equal_sentencepieces(model, sentencepiece, text):
    assert tokenize(model, text) == sentencepiece.encode(text)


@pytest.mark.parametrize(
    ("token_string", "token"), [("<pad>", 0), ("</s>", 1), ("<extra_id_0>", 32099), ("<extra_id_99>", 32000)]
)
def test_control_tokens_are_parsed_only_with_parse_special(model, token_string, token):
    assert tokenize(model, token_string, parse_special=True) == [token]
    assert token not in tokenize(model, f"before{token_string} {token_string} after")


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("translate English to German: The house is wonderful.", "Das Haus ist schön."),
        ("Review: I loved every minute of it.\nIs this review positive or negative?", "positive"),
        ("Review: It broke after a day, a waste of money.\nIs this review positive or negative?", "negative"),
    ],
)
def test_greedy_answers_equal_the_original_models(model, sentencepiece, prompt, answer):
    assert sentencepiece.decode(generate_greedy(model, prompt)) == answer


def test_the_file_states_its_name_and_context(model):
    name = ctypes.create_string_buffer(64)
    llama_cpp.llama_model_meta_val_str(model, b"general.name", name, len(name))
    assert name.value == b"flan-t5-small"
    assert llama_cpp.llama_model_n_ctx_train(model) == 512


def test_a_missing_directory_is_rejected(tmp_path):
    assert_rejected(tmp_path / "absent", tmp_path / "out", "not a directory")


def test_a_missing_file_is_named(checkpoint, tmp_path):
    (checkpoint / "spiece.model").unlink()
    assert_rejected(checkpoint, tmp_path / "out", "has no spiece.model")


@pytest.mark.parametrize("name", ["config.json", "spiece.model", "model.safetensors"])
def test_a_truncated_file_is_named(checkpoint, tmp_path, name):
    with (checkpoint / name).open("rb") as file:
        start = file.read(500)
    replace_file(checkpoint / name, start)
    assert_rejected(checkpoint, tmp_path / "out", name)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "bert"}, "model_type"),
        ({"feed_forward_proj": "relu"}, "feed_forward_proj"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"d_model": 768}, "config.json implies (32128, 768)"),
    ],
)
def test_another_architecture_is_rejected(checkpoint, tmp_path, change, reason):
    config = json.loads((checkpoint / "config.json").read_bytes())
    replace_file(checkpoint / "config.json", json.dumps(config | change).encode())
    assert_rejected(checkpoint, tmp_path / "out", reason)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("config.json", {"rope_scaling": {"factor": 8}}, "rope_scaling"),
        ("tokenizer.json", {"pre_tokenizer": {"pretokenizers": [{"type": "Split"}]}}, "pre_tokenizer"),
    ],
)
def test_a_llama_that_is_not_smollm2_is_rejected(tmp_path, name, change, reason):
    checkpoint = link_checkpoint(SMOLLM2.download(), tmp_path / "checkpoint")
    replace_file(checkpoint / name, json.dumps(json.loads((checkpoint / name).read_bytes()) | change).encode())
    assert_rejected(checkpoint, tmp_path / "out", reason)


def test_a_missing_tensor_is_named(checkpoint, tmp_path):
    replace_file(checkpoint / "model.safetensors", safetensors.numpy.save({"other": np.zeros(1, np.float32)}))
    assert_rejected(checkpoint, tmp_path / "out", "shared.weight")


def test_a_write_that_fails_half_way_leaves_no_file(checkpoint, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, 5_000_000))

    assert_rejected(checkpoint, tmp_path / "out", "Cannot convert", preexec_fn=limit_file_size)
