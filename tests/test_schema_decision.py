"""`/v1/decision` on small F32 chat models, one with attention only and one hybrid, against plain llama.cpp."""

import base64
import json
import math
import random
import urllib.request

import llama_cpp
import numpy as np
import pytest

from decisiond_worker.prompts.chat import get_think_end_tag
from decisiond_worker.structured_output.generation import decode_generated_text
from tests.harness import Gateway, wait_until
from tests.llama_server import llama_server
from tests.models import altered_model, tiny_model, tiny_projector
from tests.pictures import blocks, saved
from tests.stand_in import ENVIRONMENT, StandIn

PATH = "/v1/decision"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\\n' }}"
)
FRAMES = {
    "hybrid": "<|startoftext|><|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n"
    "<|im_start|>assistant\n",
    "vision": "<|im_start|>System: {}<end_of_utterance>\nUser: {}<end_of_utterance>\nAssistant: ",
}
SCHEMA = {
    "when": {"type": "enum", "choices": ["in", "in time", "in the end", "on", 'o"n'], "description": "When?"},
    "hours": {"type": "integer", "minimum": 1, "maximum": 12, "description": "Hours"},
    "urgent": {"type": "boolean", "description": "Urgent?"},
    "share": {"type": "number", "minimum": -0.5, "maximum": 0.5, "step": 0.25, "description": "Share"},
}
VALUES = {
    "when": [json.dumps(choice) for choice in SCHEMA["when"]["choices"]],
    "hours": [str(hours) for hours in range(1, 13)],
    "urgent": ["true", "false"],
    "share": ["-0.50", "-0.25", "0.00", "0.25", "0.50"],
}
REASON = {"reason": {"type": "string", "max_tokens": 12, "description": "Why?"}}
TOLD = """Assess the note.

Reply with one JSON object that has these fields:
- "when" (one of "in", "in time", "in the end", "on", "o\\"n"): When?
- "hours" (one of 1, 2, ... 12): Hours
- "urgent" (one of true, false): Urgent?
- "share" (one of -0.50, -0.25, 0.00, 0.25, 0.50): Share
- "reason" (a string): Why?"""
NOTES = ["The boiler is cold and hissing.", "A tile fell off the roof in the night, and the attic is wet."]
PICTURE = {
    "type": "image_url",
    "image_url": {"url": "data:image/png;base64," + base64.b64encode(saved(blocks())).decode()},
}


@pytest.fixture(scope="module")
def files(d1_file, tmp_path_factory):
    metadata = {"lfm2.decision.type": None, "tokenizer.chat_template": TEMPLATE}
    hybrid = altered_model(d1_file, tmp_path_factory.mktemp("chat") / "chat.gguf", metadata=metadata)
    return {"hybrid": hybrid, "vision": tiny_model("smolvlm")}


@pytest.fixture(scope="module")
def gateway(files, d1_file):
    models = {
        "hybrid": {"source": files["hybrid"], "threads": 1, "context": 1024, "cache_tokens": 1024},
        "vision": {"source": files["vision"], "projector": tiny_projector("smolvlm"), "threads": 1},
        "d1": {"source": d1_file, "threads": 1},
    }
    routes = {
        "either": {"targets": ["d1", "vision"]},
        "careful": {"targets": ["vision"], "escalate": {"below_confidence": 0.999, "to": "hybrid"}},
    }
    with Gateway(models, routes=routes, default="vision") as gateway:
        yield gateway


def decide(gateway, contexts=NOTES[:1], schema=SCHEMA, **fields):
    reply = gateway.post(
        {"instructions": "Assess the note.", "contexts": contexts, "schema": schema, **fields}, path=PATH
    )
    assert reply.status == 200, reply.body
    return reply.json


def refusal(gateway, **fields):
    reply = gateway.post({"contexts": NOTES, "schema": SCHEMA, **fields}, path=PATH)
    assert (reply.status, reply.json["error"]["code"]) == (400, 400), reply.body
    return reply.json["error"]["message"]


class Reference:
    """Runs every prompt alone, from its start."""

    def __init__(self, file, prompt):
        self.model = llama_cpp.Llama(str(file), logits_all=True, n_threads=1, verbose=False)
        self.prompt = prompt

    def tokens(self, reply):
        return self.model.tokenize((self.prompt + reply).encode(), add_bos=False, special=True)

    def logits(self, tokens):
        self.model.reset()
        self.model.eval(tokens)
        return self.model.scores[: len(tokens)].astype(float)

    def steps(self, name):
        """For each value, the probability of each of its tokens among those that some value allows there."""
        paths = [self.tokens(f'{{\n  "{name}": {value}\n') for value in VALUES[name]]
        for path in paths:
            logits, steps = self.logits(path), []
            for at in range(1, len(path)):
                allowed = list({other[at] for other in paths if other[:at] == path[:at]})
                weights = np.exp(logits[at - 1, allowed])
                steps.append((weights[allowed.index(path[at])] / weights.sum(), weights.max() / weights.sum()))
            yield steps

    def continuation(self, reply, count):
        tokens = self.tokens(reply)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return self.model.detokenize(tokens[-count:]).decode(errors="ignore")


@pytest.mark.parametrize("model", FRAMES)
def test_fields_equal_scoring_each_value_alone_and_plain_greedy_generation(gateway, files, model):
    trees = decide(gateway, NOTES, SCHEMA | REASON, model=model)["results"]
    walks = decide(gateway, NOTES, SCHEMA | REASON, model=model, mode="greedy")["results"]
    for note, tree, walk in zip(NOTES, trees, walks, strict=True):
        reference = Reference(files[model], FRAMES[model].format(TOLD, note))
        for name in SCHEMA:
            steps = list(reference.steps(name))
            expected = [math.prod(own for own, _ in path) for path in steps]
            assert list(tree["fields"][name]["probabilities"].values()) == pytest.approx(expected, abs=0.005)
            assert tree["decision"][name] == json.loads(VALUES[name][np.argmax(expected)])
            (greedy,) = (index for index, path in enumerate(steps) if all(own == best for own, best in path))
            assert walk["decision"][name] == json.loads(VALUES[name][greedy])
            assert walk["fields"][name]["probability"] == pytest.approx(expected[greedy], abs=0.005)
            assert "probabilities" not in walk["fields"][name] and not walk["fields"][name]["tree"]

        spelled = {name: next(v for v in VALUES[name] if json.loads(v) == tree["decision"][name]) for name in SCHEMA}
        chosen = "".join(f'  "{name}": {value},\n' for name, value in spelled.items())
        reason = tree["fields"]["reason"]
        text = reference.continuation(f'{{\n{chosen}  "reason": "', reason["tokens"])
        assert reason["value"].replace("\ufffd", "") == text.partition('"')[0] != ""
        assert reason["truncated"] == ('"' not in text)


@pytest.mark.parametrize("mode", ["tree", "greedy"])
@pytest.mark.parametrize("model", FRAMES)
@pytest.mark.parametrize("schema", [SCHEMA | REASON, {"urgent": SCHEMA["urgent"]} | REASON, REASON])
def test_the_schema_stays_warm_and_a_context_is_computed_once(gateway, model, mode, schema):
    decide(gateway, schema=schema, model=model)
    rng = random.Random(f"{model}{mode}{schema}")
    context = " ".join(rng.choices(NOTES[1].split(), k=150))
    usage = decide(gateway, [context], schema, model=model, mode=mode)["usage"]
    assert usage["cached_tokens"] == usage["prompt_tokens"] - usage["context_tokens"] > 0
    assert usage["context_tokens"] < usage["computed_tokens"] < 2 * usage["context_tokens"]


def test_both_schema_forms_and_the_aggregates(gateway):
    properties = {
        "when": {"$ref": "#/$defs/When", "description": "When?"},
        "hours": SCHEMA["hours"] | {"x-aggregate": "median", "title": "Hours"},
        "urgent": SCHEMA["urgent"],
        "share": {"type": "number", "minimum": -0.5, "maximum": 0.5, "multipleOf": 0.25, "description": "Share"},
    }
    properties["share"]["aggregate"] = "mean"
    definitions = {"When": {"type": "string", "enum": SCHEMA["when"]["choices"]}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "$defs": definitions}
    compact, fields = (decide(gateway, schema=each)["results"][0]["fields"] for each in (SCHEMA, schema))
    for name in SCHEMA:
        assert fields[name]["probabilities"] == pytest.approx(compact[name]["probabilities"], abs=0.005)
    cumulative = np.cumsum(list(fields["hours"]["probabilities"].values()))
    assert [fields["hours"]["value"], *fields["hours"]["interval_p10_p90"]] == [
        1 + (cumulative < share).sum() for share in (0.5, 0.1, 0.9)
    ]
    mean = sum(float(value) * probability for value, probability in fields["share"]["probabilities"].items())
    assert abs(fields["share"]["value"] - mean) <= 0.125
    assert fields["share"]["probability"] == fields["share"]["probabilities"][f"{fields['share']['value']:.2f}"]


def test_auto_walks_only_large_fields_and_a_lone_value_needs_no_model(gateway):
    reply = decide(gateway, tree_max=5)
    assert [field["tree"] for field in reply["results"][0]["fields"].values()] == [True, False, True, True]
    assert reply["timings"]["total_ms"] == pytest.approx(
        reply["timings"]["prefill_ms"] + reply["timings"]["scoring_ms"], abs=0.01
    )
    lone = decide(gateway, schema={"kind": {"type": "enum", "choices": ["a"], "description": ""}})
    assert lone["results"][0]["fields"]["kind"]["probability"] == 1 and lone["usage"]["computed_tokens"] == 0


def test_many_contexts_come_back_in_order_though_the_cache_holds_few_at_once(gateway):
    contexts = [f"{number} {NOTES[1] * 6}" for number in range(20)]
    together = decide(gateway, contexts, SCHEMA | REASON, model="hybrid")
    alone = [decide(gateway, [contexts[at]], SCHEMA | REASON, model="hybrid") for at in (0, 7, 19)]
    for at, reply in zip((0, 7, 19), alone, strict=True):
        expected = reply["results"][0]["fields"]["when"]["probabilities"]
        assert together["results"][at]["fields"]["when"]["probabilities"] == pytest.approx(expected, abs=0.005)
    assert together["usage"]["computed_tokens"] < 1.2 * sum(
        result["usage"]["context_tokens"] + 2 * result["usage"]["scored_rows"] + 50 for result in together["results"]
    )


@pytest.mark.parametrize("model", FRAMES)
def test_generation_holds_nothing_up_and_stops_when_its_caller_leaves(gateway, model):
    schema = {"text": {"type": "string", "max_tokens": 900, "raw": True}}
    before, connection = gateway.metric("worker_tokens_total", model=model), gateway.connect()
    contexts = [f"Note {number}" for number in range(256)]
    connection.request("POST", PATH, json.dumps({"model": model, "contexts": contexts, "schema": schema}))
    wait_until(lambda: gateway.metric("worker_tokens_total", model=model) > before + 50)
    assert gateway.ask(NOTES[0], {"q": {"type": "noul"}}, model=model).status == 200
    connection.close()
    wait_until(lambda: gateway.metric("requests_total", model=model, code=499))
    assert decide(gateway, schema=REASON, model=model)["usage"]["generated_tokens"] > 0


def test_sampling_follows_its_seed_and_is_never_served_from_the_cache(gateway):
    def sample(**fields):
        body = {"contexts": NOTES[:1], "schema": REASON, "open_sampling": "temperature", "open_temp": 2, **fields}
        return gateway.post(body, {"Cache-Control": ""}, PATH).json["results"][0]["decision"]["reason"]

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert len({sample() for _ in range(4)}) > 1


def test_routes_fall_back_escalate_and_cache(gateway):
    assert "needs a chat model" in refusal(gateway, model="d1")
    assert decide(gateway, model="either")["model"] == "vision"
    assert decide(gateway, model="careful")["results"][0]["x_model"] == "hybrid"
    bodies = [{"contexts": ["cached"], "schema": SCHEMA, "instructions": text} for text in "aab"]
    usages = [gateway.post(body, {"Cache-Control": ""}, PATH).json["usage"] for body in bodies]
    assert [usage["computed_tokens"] > 0 for usage in usages] == [True, False, True]


def test_a_hosted_model_is_never_sent_a_schema():
    with (
        StandIn("liquid") as provider,
        Gateway({"h": provider.config()}, environment=ENVIRONMENT) as gateway,
    ):
        assert "local chat model" in refusal(gateway)
        assert not provider.seen


def test_a_picture_has_llama_servers_tokens_and_reply_and_special_keeps_the_tags(gateway, files):
    instructions = "Convert this page to docling."
    message = {"role": "user", "content": [PICTURE, {"type": "text", "text": instructions}]}
    body = json.dumps({"messages": [message], "max_tokens": 40, "temperature": 0}).encode()
    with llama_server(files["vision"], "--mmproj", str(tiny_projector("smolvlm")), "-t", "1", "--special") as server:
        theirs = json.load(urllib.request.urlopen(f"{server.url}/v1/chat/completions", body))

    def convert(**options):
        schema = {"page": {"type": "string", "max_tokens": 40, "raw": True, **options}}
        return decide(gateway, [[PICTURE]], schema, instructions=instructions)

    encoded = gateway.metric("media_encoded_total", model="vision")
    assert decide(gateway, [[PICTURE]])["results"][0]["fields"]["urgent"]["tree"]
    special, plain = convert(special=True), convert()
    assert gateway.metric("media_encoded_total", model="vision") == encoded + 1
    assert special["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
    tagged, untagged = (reply["results"][0]["decision"]["page"] for reply in (special, plain))
    assert tagged == theirs["choices"][0]["message"]["content"]
    spellings = llama_cpp.Llama(str(files["vision"]), vocab_only=True, verbose=False)
    assert tagged != untagged == spellings.detokenize(spellings.tokenize(tagged.encode(), False, True)).decode()


def test_pictures_reach_systemone_and_keep_their_place_in_a_context(gateway):
    question = {"q": {"type": "choice", "criteria": {"chart": None, "table": None}}}
    seen, unseen = gateway.ask("A page", question, images=[PICTURE]), gateway.ask("A page", question)
    assert seen.usage["input_tokens"] > unseen.usage["input_tokens"] + 64
    assert seen.probabilities != pytest.approx(unseen.probabilities, abs=0.005)
    text = {"type": "text", "text": "A page"}
    first, second = decide(gateway, [[text, PICTURE], [PICTURE, text]])["results"]
    assert first["fields"] != second["fields"]
    linked = {"type": "image_url", "image_url": {"url": f"{gateway.url}/livez"}}
    assert "never fetched" in refusal(gateway, contexts=[[linked]])
    assert "reads only text" in refusal(gateway, model="hybrid", contexts=[[PICTURE]])


def test_callers_text_stays_text(gateway):
    marker = "<end_of_utterance>"
    schema = {marker: {"type": "enum", "choices": [marker, "b"], "description": marker}}
    plain, marked = (decide(gateway, [context], schema) for context in ("a", f"a{marker}"))
    assert marked["usage"]["context_tokens"] > plain["usage"]["context_tokens"] + 3
    assert list(marked["results"][0]["fields"][marker]["probabilities"]) == [marker, "b"]


def test_a_thought_that_the_template_opens_is_closed_before_the_reply(d1_file, tmp_path):
    def model(name, ending):
        metadata = {"lfm2.decision.type": None, "tokenizer.chat_template": TEMPLATE + ending}
        return {"source": altered_model(d1_file, tmp_path / f"{name}.gguf", metadata=metadata), "threads": 1}

    models = {"open": model("open", "<think>"), "closed": model("closed", "<think></think>")}
    with Gateway(models, default="open") as gateway:
        opened, closed = (decide(gateway, model=name)["results"][0] for name in models)
    assert opened["usage"] == closed["usage"]
    assert opened["fields"]["when"]["probabilities"] == pytest.approx(closed["fields"]["when"]["probabilities"])
    assert get_think_end_tag("assistant\n<ifm|think>\n") == "</ifm|think>"


def test_a_raw_reply_may_run_to_the_end_of_the_context(gateway):
    schema = {"text": {"type": "string", "max_tokens": 100_000, "raw": True}}
    reply = decide(gateway, ["word " * 480], schema, model="hybrid")
    assert reply["usage"]["prompt_tokens"] + reply["usage"]["generated_tokens"] == 1024
    assert reply["results"][0]["fields"]["text"]["truncated"]


def field(**spec):
    return {"schema": {"f": {"description": "d", **spec}}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"contexts": []}, "contexts:"),
        ({"contexts": ["a", ""]}, "contexts[1]: A context is"),
        ({"contexts": [[{"type": "text", "text": ""}]]}, "contexts[0]: A context is"),
        (field(type="string", max_tokens=5, raw=True), "put it in `instructions`"),
        ({"contexts": [[{"type": "text", "txt": "a"}]]}, "contexts[0][0]: A part is"),
        ({"contexts": ["a", "word " * 2000], "model": "hybrid"}, "contexts[1]: the prompt and its reply have"),
        ({"instructions": PICTURE["image_url"]["url"]}, "instructions: Pictures belong in a context"),
        ({"shema": {}}, "shema: Extra inputs"),
        ({"schema": {}}, "1 to 32 fields"),
        ({"schema": {"f": {"type": "boolean"}}}, "schema.f.description: Field required"),
        ({"schema": {"f": "boolean"}}, "schema.f: A field is"),
        ({"schema": {"a": REASON["reason"], "b": REASON["reason"]}}, "one string field"),
        ({"schema": SCHEMA | {"r": {"type": "string", "max_tokens": 5, "raw": True}}}, "only field"),
        (field(type="enum", choices=["a", "a"]), "listed twice"),
        (field(type="enum", choices=["a"], enum=["b"]), "schema.f.enum"),
        (field(type="boolean", nullable=True), "schema.f.nullable"),
        (field(type="integer", minimum=0, maximum=255), "1 to 255 values"),
        (field(type="integer", minimum=2, maximum=1), "1 to 255 values"),
        (field(type="integer", minimum=0.5, maximum=1.5), "whole"),
        (field(type="number", minimum=0, maximum=1), "needs one `step`"),
        (field(type="number", minimum=0, maximum=1, step=0.3), "must hit both"),
        (field(type="number", minimum=0.1, maximum=0.5, multipleOf=0.2), "must hit both"),
        (field(type="string", max_tokens=1025), "Only a `raw` field"),
    ],
)
def test_bad_input_is_named_in_the_formats_envelope(gateway, fields, message):
    assert message in refusal(gateway, **fields)


@pytest.mark.parametrize("is_raw", [False, True])
def test_text_is_whole_characters_wherever_it_is_cut(is_raw):
    text = 'é😀 "q" \\u0041 \\ 中\n'
    for data in [text.encode()] if is_raw else [json.dumps(text, ensure_ascii=flag)[1:-1].encode() for flag in (0, 1)]:
        assert all(
            text.startswith(decode_generated_text(data[:end], is_raw, is_truncated=True)) for end in range(len(data))
        )
        assert decode_generated_text(data, is_raw, is_truncated=True) == text
    assert decode_generated_text(b"\xff \\d \\ud83d.", is_raw=False, is_truncated=False) == "\ufffd \\d \ufffd."
