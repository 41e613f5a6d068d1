"""Prompt rendering, escaping, tokenization and truncation, on real vocabularies."""

import json
import random

import pytest

from decisiond.api.media import media_from_bytes
from decisiond_worker import families
from decisiond_worker.errors import UnsupportedInputError
from decisiond_worker.families import select_family
from decisiond_worker.prompts.caching_tokenizer import CachingTokenizer
from decisiond_worker.prompts.content import map_strings, to_json, to_plain_lines
from decisiond_worker.prompts.escaping import SpecialTokenEscaper
from decisiond_worker.prompts.templates import compile_template
from decisiond_worker.runners.llama.multimodal import LlamaMultimodalProcessor
from tests.families import FRAGMENTS, OCR_FAMILY, TEXT_FAMILIES, create_family, create_tasks, load_model
from tests.models import DECISION_FAMILIES, tiny_projector
from tests.pictures import picture


@pytest.fixture(params=TEXT_FAMILIES)
def model(request):
    assert select_family(load_model(request.param)).name == request.param
    return load_model(request.param)


def test_every_family_has_a_model_to_be_tested_on():
    assert sorted(families.DECISION_FAMILIES) == sorted(DECISION_FAMILIES)


def concatenate_tokens(task):
    return "".join(prompt.encoder_tokens + prompt.tokens for prompt in task.prompts)


def decode_prompt(model, prompt):
    return b"".join(map(model.tokenizer.decode_token, prompt.encoder_tokens or prompt.tokens)).decode()


@pytest.mark.parametrize("family", ["instruct", "lfm2-d1", "lev", "granite-switch", "vllm-decision2"])
def test_tokenizing_with_a_prefix_equals_tokenizing_the_whole_text(family):
    rng, tokenizer = random.Random(0), CachingTokenizer(load_model(family).tokenizer, parse_special=True)
    for _ in range(3000):
        prefix, suffix = ("".join(rng.choices(FRAGMENTS, k=rng.randrange(7))) for _ in range(2))
        assert tokenizer.tokenize_with_prefix(
            "", tokenizer.create_prefix("", prefix), prefix + suffix
        ) == tokenizer.tokenize(prefix + suffix)


def test_a_state_is_tokenized_once_and_a_repeated_question_not_again(model, monkeypatch):
    family, tokenized_texts = select_family(model)(model, None), []
    tokenize = model.tokenizer.tokenize
    monkeypatch.setattr(
        model.tokenizer, "tokenize", lambda text, **options: tokenized_texts.append(text) or tokenize(text, **options)
    )
    questions = [{"type": "noul", "instructions": f"Is it {word}?"} for word in ("late", "lost", "wet")]
    create_tasks(family, "The first parcel" + " and so on" * 9, *questions)
    create_tasks(family, "The second parcel" + " and so on" * 9, *questions)
    # The overlap is tokenized twice, and a joint family may render the questions with the state.
    counts = [sum(word in text for text in tokenized_texts) for word in ("first", "second", "late", "lost", "wet")]
    assert counts[:2] == [1, 1] and (family.joint_questions or counts[2:] == [1, 1, 1])


def get_control_tokens(tokenizer):
    control_tokens = {
        tokenizer.tokenize(token_string, parse_special=True) for token_string in tokenizer.special_token_strings
    }
    return control_tokens - (set(tokenizer.unknown_tokens) - {tokenizer.eos})


def test_client_text_never_becomes_a_control_token(model):
    family, control_tokens = select_family(model)(model, 4096), get_control_tokens(model.tokenizer)

    def find_control_tokens(text):
        criteria = {text: None, "b": {text: text}, "c": f"c{text}"}
        choice = {"type": "choice", "instructions": [text], "criteria": criteria}
        noul = {"type": "noul", "instructions": text, "criteria": {"true": text}}
        score = {"type": "score", "criteria": ["low", text]}
        tasks = create_tasks(family, {text: [text]}, choice, noul, score, truncate=True)
        tasks += create_tasks(family, text, noul, truncate=True, id_prefix=text)
        return [token for task in tasks for token in concatenate_tokens(task) if token in control_tokens]

    expected = find_control_tokens("plain")
    assert control_tokens
    for token_string in model.tokenizer.special_token_strings:
        assert find_control_tokens(f"a {token_string[:2]}{token_string}{token_string}") == expected, token_string


def test_client_text_between_images_never_becomes_a_control_token_or_a_media_marker():
    model = load_model(OCR_FAMILY)
    family = select_family(model)(model, None, LlamaMultimodalProcessor(str(tiny_projector(OCR_FAMILY)), model, 1))
    control_tokens, media = get_control_tokens(model.tokenizer), (media_from_bytes(picture(), ()),) * 2

    def find_control_tokens(text):
        (task,) = create_tasks(family, text, {"type": "noul"}, media=media)
        return [token for token in concatenate_tokens(task) if token in control_tokens], len(task.prompts[0].media)

    for token_string in [*model.tokenizer.special_token_strings, "<__media__>"]:
        assert find_control_tokens(token_string) == find_control_tokens("plain"), token_string


def test_escaping_handles_overlapping_tokens_and_keeps_keys_distinct():
    escaper = SpecialTokenEscaper(["<<a", "<a", "aa"])
    assert escaper.escape_text("<<aaa").replace("\u200b", "_") == "<_<_a_a_a"
    assert len(map_strings({"<a": 1, "<\u200ba": 2}, escaper.escape_text)) == 2


@pytest.mark.parametrize("filler", ["word ", "é ü "], ids=["ASCII", "accents"])
def test_a_state_over_the_context_is_rejected_with_both_counts_unless_truncate_is_set(model, filler):
    question = {"type": "noul", "instructions": "Should we cancel?"}
    state = "Dear all " + filler * 300 + "Please stop order 1001"
    (full_task,) = create_tasks(select_family(model)(model, 4096), state, question)
    length = len(full_task.prompts[0].encoder_tokens or full_task.prompts[0].tokens)
    assert create_tasks(select_family(model)(model, length), state, question)[0].truncated_token_counts == {}

    family = select_family(model)(model, length - 50)
    with pytest.raises(UnsupportedInputError, match=f"has {length} tokens .* takes {length - 50}; .*truncate"):
        create_tasks(family, state, question)
    (truncated_task,) = create_tasks(family, state, question, truncate=True)
    text = b"".join(
        map(model.tokenizer.decode_token, truncated_task.prompts[0].encoder_tokens or truncated_task.prompts[0].tokens)
    )
    assert truncated_task.truncated_token_counts == {"state": 50}
    assert (
        truncated_task.num_prefix_tokens + truncated_task.num_suffix_tokens
        == full_task.num_prefix_tokens + full_task.num_suffix_tokens - 50
    )
    assert b"Dear all" in text and b"Should we cancel?" in text and b"order" not in text


def test_a_question_over_the_context_is_rejected_even_if_truncate_is_set(model):
    family = select_family(model)(model, 64)
    with pytest.raises(UnsupportedInputError, match="even with no state") as rejection:
        create_tasks(family, "x", {"type": "noul", "instructions": "why " * 200}, truncate=True)
    assert rejection.value.location in (("questions", "q0"), None if family.joint_questions else ())


@pytest.mark.parametrize(
    ("family", "state", "question", "part"),
    [
        ("laya", "x", {"type": "noul", "instructions": "why " * 200}, "question"),
        ("laya", "x", {"type": "choice", "criteria": {"a": "so " * 60, "b": None}}, "options"),
        ("laya", "x", {"type": "choice", "criteria": {f"the {n} of them all": None for n in range(40)}}, "options"),
        ("lfm2-d1-omni", "x", {"type": "noul", "instructions": "why " * 200}, "question"),
        ("lfm2-d1-omni", "x", {"type": "choice", "criteria": {"a": "so " * 60, "b": None}}, "options"),
        ("lfm2-d1-omni", "so " * 17_000, {"type": "noul"}, "state"),
        ("h2o-lightning", "so " * 32_100, {"type": "noul"}, "state"),
    ],
    ids=lambda value: value[:14] if isinstance(value, str) else "",
)
def test_input_that_llama_server_truncates_silently_is_rejected_or_reported(family, state, question, part):
    instance = create_family(family, 32_768)
    with pytest.raises(UnsupportedInputError, match=r"has \d+ tokens and .* \d+; .*truncate") as rejection:
        create_tasks(instance, state, question)
    assert rejection.value.location == (("state",) if part == "state" else ("questions", "q0"))
    assert create_tasks(instance, state, question, truncate=True)[0].truncated_token_counts[part] > 0


def test_a_null_state_is_rejected_by_a_family_that_would_render_it_as_text():
    with pytest.raises(UnsupportedInputError, match="needs a state"):
        create_tasks(create_family("lev"), None, {"type": "noul"})


@pytest.mark.parametrize("state", ["", " ", {}, []])
def test_an_empty_state_is_rendered_with_its_question(model, state):
    (task,) = create_tasks(select_family(model)(model, None), state, {"type": "noul", "instructions": "Is it late?"})
    assert "Is it late?" in decode_prompt(model, task.prompts[0])
    assert task.num_suffix_tokens > 0


def test_json_is_serialized_as_in_training():
    value = {"b": [1e16, 1e-7, 1.0, 2**80, None, True, {}, []], "a": {"<é>": "\"\\\n\x00\x7f\u2028📦'&"}}
    for indent in (None, 2):
        assert to_json(value, indent=indent) == json.dumps(value, indent=indent, ensure_ascii=False)


def test_plain_lines_keep_every_key_and_value():
    state = {"id": 7, "tags": ["a", None], "by": {"name": "Ann", "pets": []}}
    assert to_plain_lines(state) == "id: 7\ntags 1: a\ntags 2: null\nby name: Ann\nby pets: none"
    with pytest.raises(UnsupportedInputError, match="renders to more than"):
        to_plain_lines({"k" * 10**6: [0] * 10**5})


def test_templates_support_the_extensions_that_chat_templates_use():
    source = "{% generation %}\n{{ x | tojson }}{% endgeneration %}"
    source += "{% for i in x %}{% break %}{% endfor %}{{ strftime_now('%%') }}"
    assert compile_template(source)(x=["<é>"]) == '["<é>"]%'
