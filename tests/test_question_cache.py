"""A repeated question is not rendered or tokenized again, and reusing it never changes a prompt or an answer."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import jinja2
import numpy as np
import pytest

from decisiond.api.media import media_from_bytes
from decisiond_worker.errors import ModelError, UnsupportedInputError
from decisiond_worker.families import select_family
from decisiond_worker.prompts.caching_tokenizer import CachingTokenizer
from decisiond_worker.prompts.lru_cache import LruCache, estimate_bytes
from decisiond_worker.prompts.templates import compile_split_template, compile_template
from decisiond_worker.runners.llama.multimodal import LlamaMultimodalProcessor
from tests.families import FRAGMENTS, TEXT_FAMILIES, create_family, create_tasks, load_model
from tests.models import tiny_projector
from tests.pictures import picture

SPLIT_FAMILIES = ["lfm2-d1", "lfm3-d1", "lfm3-d1-omni", "granite-switch", "lev", "openjev", "pplx-decider", "vllm-d3"]
QUESTIONS = [
    {"type": "noul", "instructions": "Is it late?"},
    {"type": "choice", "instructions": "Which team?", "criteria": {"billing": "refunds", "shipping": None}},
    {"type": "score", "instructions": "How urgent?", "criteria": ["low", "high"]},
]
# In each of these, a naive split at the first use of a question variable would change the output.
DEPENDENT_TEMPLATES = {
    "state in the question part": "{{ state }}\nQ: {{ instructions }}{{ state | length }}",
    "media in the question part": "{{ state }}\nQ: {{ instructions }}{{ images | length }}",
    "question in the state part": "{{ state | upper if type == 'score' else state }}\nQ: {{ instructions }}",
    "assignment": "{% set n = state | length %}{{ state }}\nQ: {{ instructions }}{{ n }}",
    "reassigned constant": (
        "{% set n = 0 %}{% if state | length > 3 %}{% set n = 1 %}{% endif %}{{ state }}\nQ: {{ instructions }}{{ n }}"
    ),
    "block assignment": "{% set s %}{{ state }}{% endset %}{{ s }}\nQ: {{ instructions }}{{ s | length }}",
    "namespace": (
        "{% set ns = namespace(n=0) %}{% for c in state %}{% set ns.n = ns.n + 1 %}{% endfor %}"
        "{{ state }}\nQ: {{ instructions }}{{ ns.n }}"
    ),
    "macro": "{% macro size() %}{{ state | length }}{% endmacro %}{{ state }}\nQ: {{ instructions }}{{ size() }}",
    "stateful helper": (
        "{% set c = cycler(1, 2) %}{% if state | length > 3 %}{{ c.next() }}{% endif %}"
        "{{ state }}\nQ: {{ instructions }}{{ c.next() }}"
    ),
    "shadowed later": (
        "{% for _ in 'a' %}{{ range is defined }}{% endfor %}{{ state }}\nQ: {{ instructions }}{% set range = 1 %}"
    ),
    "block": "{% block b %}{{ state }}{% endblock %}\nQ: {{ instructions }}{{ self.b() | length }}",
}


def create_random_text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randrange(4)))


def create_random_content(rng):
    text = create_random_text(rng)
    return rng.choice([text, text, [text, 1.5], {"b": text, "a": None}])


def create_random_question(rng):
    question_type = rng.choice(["noul", "choice", "score"])
    if question_type == "score":
        criteria = [f"{level}{create_random_text(rng)}" for level in range(rng.randint(2, 4))]
    else:
        keys = rng.sample(["true", "false"], 2) if question_type == "noul" else rng.sample(["a", "b", "c_d", "é"], 3)
        criteria = {key: rng.choice([None, create_random_content(rng)]) for key in keys}
    return {"type": question_type, "instructions": rng.choice([None, create_random_content(rng)]), "criteria": criteria}


def create_scores(task):
    rng = np.random.default_rng(0)
    return [
        [rng.normal(size=len(output.token_ids or range(4))) for output in prompt.outputs] for prompt in task.prompts
    ]


def run_request(family, state, questions, **options):
    """Return the prompts and the answers for fixed scores, or the rejection."""
    try:
        tasks = create_tasks(family, state, *questions, **options)
    except UnsupportedInputError as error:
        return error.code, str(error), error.location
    return [(task.prompts, task.build_answers(create_scores(task))) for task in tasks]


def disable_caching(monkeypatch):
    """A family that is created and used under this patch renders and tokenizes every prompt whole."""
    monkeypatch.setattr("decisiond_worker.prompts.templates.split_statements", lambda *_: None)
    monkeypatch.setattr(LruCache, "get", lambda *_: None)
    monkeypatch.setattr(CachingTokenizer, "tokenize_with_prefix", lambda self, _, prefix, text: self.tokenize(text))


def record_work(monkeypatch, model):
    """Return a list that receives every text that is rendered or tokenized."""
    texts, render, tokenize = [], jinja2.Template.render, model.tokenizer.tokenize
    monkeypatch.setattr(jinja2.Template, "render", lambda *arguments: texts.append(render(*arguments)) or texts[-1])
    monkeypatch.setattr(
        model.tokenizer, "tokenize", lambda text, **options: texts.append(text) or tokenize(text, **options)
    )
    return texts


@pytest.mark.parametrize("name", SPLIT_FAMILIES)
def test_with_repeated_questions_only_the_state_is_rendered_and_tokenized(name, monkeypatch):
    family = create_family(name)
    create_tasks(family, "The first parcel", *QUESTIONS)
    texts = record_work(monkeypatch, load_model(name))
    create_tasks(family, "The second parcel", *QUESTIONS)
    assert len(texts) == 2
    assert all("second parcel" in text and "late" not in text for text in texts)


def test_a_question_is_not_reused_across_cache_namespaces(monkeypatch):
    family = create_family("lfm2-d1")
    create_tasks(family, "parcel", *QUESTIONS, cache_namespace="first")
    texts = record_work(monkeypatch, load_model("lfm2-d1"))
    create_tasks(family, "parcel", *QUESTIONS, cache_namespace="second")
    assert sum("Is it late?" in text for text in texts) == 2


@pytest.mark.parametrize("name", TEXT_FAMILIES)
def test_cached_results_equal_uncached_results(name, monkeypatch):
    rng = random.Random(name)
    question_pool = [create_random_question(rng) for _ in range(10)]
    requests = [
        (
            rng.choice([None, "word " * 500, *(create_random_content(rng) for _ in range(6))]),
            rng.choices(question_pool, k=rng.randint(1, 3)),
            {"truncate": rng.random() < 0.7, "id_prefix": rng.choice("pq")},
        )
        for _ in range(80)
    ]
    family = create_family(name, 512)
    actual = [run_request(family, state, questions, **options) for state, questions, options in requests]
    disable_caching(monkeypatch)
    family = create_family(name, 512)
    expected = [run_request(family, state, questions, **options) for state, questions, options in requests]
    assert actual == expected
    assert sum(isinstance(result, list) for result in expected) >= 20


@pytest.mark.parametrize("name", ["lfm2-d1", "openjev"])
def test_a_question_is_reused_correctly_with_and_without_images(name, monkeypatch):
    model, image = load_model(name), media_from_bytes(picture(), ())
    processor = LlamaMultimodalProcessor(str(tiny_projector(name)), model, 1)

    def tokenize_requests():
        family = select_family(model)(model, None, processor)
        return [
            [task.prompts[0].tokens for task in create_tasks(family, "parcel", *QUESTIONS, media=(image,) * count)]
            for count in (0, 1, 2, 0)
        ]

    actual = tokenize_requests()
    disable_caching(monkeypatch)
    assert actual == tokenize_requests()
    assert len(set(map(tuple, actual))) == 3


@pytest.mark.parametrize("source", DEPENDENT_TEMPLATES.values(), ids=DEPENDENT_TEMPLATES)
def test_a_template_whose_parts_depend_on_each_other_is_rendered_whole(source, monkeypatch):
    model = load_model("lfm2-d1")
    monkeypatch.setattr(model, "get_template", lambda _: source)
    family, render = create_family("lfm2-d1"), compile_template(source)
    for state in ("ab", "a longer state", "ab"):
        for question, task in zip(QUESTIONS, create_tasks(family, state, *QUESTIONS), strict=True):
            expected = render(state=state, images=[], type=question["type"], instructions=question["instructions"])
            assert task.prompts[0].tokens == model.tokenizer.tokenize(expected, parse_special=True)


@pytest.mark.parametrize(
    "expression",
    [
        "strftime_now('%f')",
        "lipsum(1)",
        "[1, 2] | random",
        "[[1, 2]] | map('random') | list",
        "[[1]] | map(type) | list",
        "json_memo",
    ],
)
def test_a_template_that_is_not_deterministic_is_not_split(expression):
    source = "{{ state }}{{ type }}{{ %s }}"
    assert compile_split_template(source % "[1] | map('string') | list", {"state"}, {"type"})
    assert compile_split_template(source % expression, {"state"}, {"type"}) is None


def test_a_split_template_renders_the_same_text_as_the_whole_template():
    statements = [
        "text\n",
        "{{ state }}",
        "{{ type }}",
        "{{ a }}",
        "{{ b }}",
        "{% set a = 'constant' %}",
        "{% set a = state %}",
        "{% set b = type %}",
        "{% if state %}{% set b = 1 %}{% endif %}",
        "{% for a in state %}{{ a }}{{ b }}{% endfor %}",
        "{% macro m() %}{{ a }}{% endmacro %}",
        "{{ m() if m is defined }}",
        "{% set state = 'x' %}",
        "{% with b = a %}{{ b }}{% endwith %}",
        "  {%- if type %} t {% endif -%}  ",
    ]
    rng, split_count = random.Random(0), 0
    for _ in range(400):
        source = "".join(rng.choices(statements, k=rng.randint(2, 6)))
        if split := compile_split_template(source, {"state"}, {"type"}):
            split_count += 1
            actual = split.render_state_part(state="st") + split.render_question_part(type="noul")
            assert actual == compile_template(source)(state="st", type="noul"), source
    assert 100 < split_count < 400


@pytest.mark.parametrize("score", [np.nan, np.inf, -np.inf])
def test_a_non_finite_logit_of_any_label_form_is_an_error(score):
    (task,) = create_tasks(create_family("lfm2-d1"), "parcel", QUESTIONS[0])
    num_forms = len(task.prompts[0].outputs[0].token_ids)
    assert num_forms > 2
    for index in range(num_forms):
        logits = np.zeros(num_forms)
        logits[index] = score
        with pytest.raises(ModelError, match="not finite"):
            task.build_answers([[logits]])


def test_the_cache_evicts_the_least_recently_used_entry_and_skips_an_oversized_one():
    cache = LruCache(25_000)
    cache.put("a", 1, 10_000)
    cache.put("b", 2, 10_000)
    cache.get("a")
    cache.put("c", 3, 10_000)
    cache.put("d", 4, 25_001)
    assert [cache.get(key) for key in "abcd"] == [1, None, 3, None]


def test_the_size_estimate_includes_nested_content():
    assert estimate_bytes({"key": [("x" * 1000, "y" * 1000)]}) > 2 * sys.getsizeof("x" * 1000)


def test_two_threads_get_correct_prompts_while_the_cache_evicts(monkeypatch):
    max_bytes = 20_000
    monkeypatch.setattr("decisiond_worker.families.readouts.label_logits._MAX_QUESTION_CACHE_BYTES", max_bytes)
    family, rng = create_family("lfm2-d1"), random.Random(0)
    question_pool = [create_random_question(rng) for _ in range(20)]
    requests = [(f"state {index}", rng.choices(question_pool, k=3)) for index in range(300)]
    with ThreadPoolExecutor(2) as executor:
        actual = list(executor.map(lambda request: run_request(family, *request), requests))
    assert max_bytes / 2 < family._question_cache.num_bytes <= max_bytes
    disable_caching(monkeypatch)
    family = create_family("lfm2-d1")
    assert actual == [run_request(family, *request) for request in requests]
