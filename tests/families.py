"""Runs a family in the test's own process, with a real vocabulary and no forward pass."""

import json
import re
from functools import cache

from pydantic import TypeAdapter

from decisiond.questions import WireQuestion
from decisiond_worker.families import select_family
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.runners.llama import library
from decisiond_worker.runners.llama.model import LlamaModel
from tests.models import DECISION_FAMILIES, flan_t5, smollm2, tiny_model

OCR_FAMILY = "openbmb-minicpm-ocr-jev"
LIKELIHOOD_MODELS = {"instruct": smollm2, "encoder-decoder": lambda: flan_t5("small")}
TEXT_FAMILIES = [*LIKELIHOOD_MODELS, *(family for family in DECISION_FAMILIES if family != OCR_FAMILY)]
# Text that tokenizers merge or split in different ways at a boundary.
FRAGMENTS = [*"\n\t .:\"'}]0é📦", *re.split("/", "\n\n/  /\r\n/'s/12/111/the/ the/ing/QUESTION:/包裹/<|im_end|>")]
FRAGMENTS += [character * 70 for character in "a 7"]
QUESTION_ADAPTER = TypeAdapter(WireQuestion)


@cache
def load_model(family):
    library.initialize_backends()
    return LlamaModel(
        str(LIKELIHOOD_MODELS[family]() if family in LIKELIHOOD_MODELS else tiny_model(family)), gpu=False
    )


def create_family(name, context=None):
    model = load_model(name)
    return select_family(model)(model, context)


def create_tasks(family, state, *wire_questions, truncate=False, media=(), id_prefix="q", cache_namespace=""):
    questions = tuple(QUESTION_ADAPTER.validate_python(question).to_question() for question in wire_questions)
    question_ids = tuple(f"{id_prefix}{index}" for index in range(len(questions)))
    request = EngineRequest(1, cache_namespace, json.dumps(state).encode(), question_ids, questions, truncate, media)
    return list(family.create_tasks(request))
