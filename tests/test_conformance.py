"""Our answers against those that llama-server gave on the same files, recorded in `conformance/`."""

import json
import random
from pathlib import Path

import pytest

from tests.harness import GPUS, Gateway
from tests.models import DECISION_FAMILIES, altered_model, tiny_model, tiny_projector

RECORDED = Path(__file__).with_name("conformance")
TOLERANCE = 0.005
FP16_TOLERANCE = 0.01


def rows(path):
    return {row["case"]: row for row in map(json.loads, path.read_text(encoding="utf-8").splitlines())}


CASES = {name: row["request"] for name, row in rows(RECORDED / "cases.jsonl").items()}
EXPECTED = {family: rows(RECORDED / "expected" / f"{family}.jsonl") for family in DECISION_FAMILIES}


def request(family, name):
    # llama-server always cuts a question to its family's budget.
    return {"model": family, "truncate": True, **CASES[name]}


def answered(family):
    return [name for name, row in EXPECTED[family].items() if "answers" in row]


def assert_conforms(expected, reply, tolerance=TOLERANCE):
    answers = expected["answers"]
    flat = {(question, key): value for question in answers for key, value in answers[question].items()}
    assert reply.probabilities == pytest.approx(flat, abs=tolerance), expected["case"]
    assert list(reply.json["answers"]) == list(answers)
    assert reply.usage["prompt_tokens"] == expected["prompt_tokens"], expected["case"]


@pytest.mark.parametrize("family", DECISION_FAMILIES)
def test_alone_and_then_all_at_once(every_family, family):
    names = answered(family)
    for name in names:
        assert_conforms(EXPECTED[family][name], every_family.post(request(family, name)))
    random.Random(1).shuffle(names)
    for name, reply in zip(names, every_family.post_together(request(family, name) for name in names), strict=True):
        assert_conforms(EXPECTED[family][name], reply)


@pytest.mark.parametrize("row", rows(RECORDED / "found.jsonl").values(), ids=lambda row: row["case"])
def test_requests_on_which_a_comparison_found_a_difference(every_family, row):
    assert_conforms(row, every_family.post(row["request"] | {"model": row["family"], "truncate": True}))


@pytest.mark.parametrize("family", DECISION_FAMILIES)
def test_what_llama_server_refuses_is_no_fault_of_ours_and_no_media_is_dropped(every_family, family):
    kinds = {name.split("-")[0] for name in answered(family)}
    for name in EXPECTED[family].keys() - answered(family):
        must_refuse = name.split("-")[0] in {"image", "audio"} - kinds
        assert every_family.post(request(family, name)).status in ((422,) if must_refuse else (200, 422)), name


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("lfm2-d1", {"devices": ["cpu", "cpu"]}),
        ("granite-switch", {"context": 4096, "cache_tokens": 4096}),
        ("nimble", {"devices": ["cpu", "cpu"]}),
    ],
    ids=["split", "attention cache overflows", "joint is not split"],
)
def test_on_a_cold_cache(family, settings):
    names = answered(family) * 2
    random.Random(2).shuffle(names)
    with Gateway({family: {"source": tiny_model(family), "threads": 1, **settings}}) as gateway:
        assert_conforms(EXPECTED[family]["questions-19"], gateway.post(request(family, "questions-19")))
        for name, reply in zip(names, gateway.post_together(request(family, name) for name in names), strict=True):
            assert_conforms(EXPECTED[family][name], reply)


def start_d1_gateway(**settings):
    # With the device named, a runner that cannot use the GPU fails instead of running on the CPU.
    model = {"source": tiny_model("lfm2-d1"), "projector": tiny_projector("lfm2-d1"), "devices": [0 if GPUS else "cpu"]}
    return Gateway({"lfm2-d1": model | {"threads": 1, **settings}})


def get_tolerance(settings):
    return FP16_TOLERANCE if settings["runtime"] == "torch" and "precision" not in settings else TOLERANCE


@pytest.mark.parametrize(
    "settings",
    [{"runtime": "llama.cpp"}, {"runtime": "torch", "precision": "fp32"}, {"runtime": "torch"}],
    ids=lambda settings: "-".join(settings.values()),
)
def test_d1_with_images_on_both_runtimes(settings):
    names, tolerance = answered("lfm2-d1"), get_tolerance(settings)
    assert any(name.startswith("image") for name in names)
    with start_d1_gateway(**settings) as gateway:
        assert [event["runtime"] for event in gateway.events("model_loaded")] == [settings["runtime"]]
        for name in names:
            assert_conforms(EXPECTED["lfm2-d1"][name], gateway.post(request("lfm2-d1", name)), tolerance)
        random.Random(1).shuffle(names)
        for name, reply in zip(names, gateway.post_together(request("lfm2-d1", name) for name in names), strict=True):
            assert_conforms(EXPECTED["lfm2-d1"][name], reply, tolerance)
        for row in rows(RECORDED / "found.jsonl").values():
            if row["family"] == "lfm2-d1":
                assert_conforms(row, gateway.post(row["request"] | {"model": "lfm2-d1", "truncate": True}), tolerance)


def test_d1_with_an_overflowing_cache_on_both_runtimes(runtime):
    settings, names = {"runtime": runtime, "context": 2048, "cache_tokens": 2048}, answered("lfm2-d1") * 2
    random.Random(2).shuffle(names)
    with start_d1_gateway(**settings) as gateway:
        replies = [gateway.post(request("lfm2-d1", "questions-19"))]
        replies += gateway.post_together(request("lfm2-d1", name) for name in names)
    for name, reply in zip(["questions-19", *names], replies, strict=True):
        assert_conforms(EXPECTED["lfm2-d1"][name], reply, get_tolerance(settings))
    assert sum(reply.usage["computed_tokens"] for reply in replies) > 2 * settings["cache_tokens"]


def test_temperatures_and_offsets_come_from_the_file(d1, d1_file, tmp_path):
    metadata = {
        "lfm2.decision.temperature.noul": 2.0,
        "lfm2.decision.temperature.choice": 9.0,
        "lfm2.decision.temperature.choice.2": 0.5,
        "lfm2.decision.score_bias.2.0": 0.693147,
    }
    questions = {
        "noul": {"type": "noul", "instructions": "Late?"},
        "choice": {"type": "choice", "criteria": {"x": None, "y": None}},
        "score": {"type": "score", "criteria": ["low", "high"]},
    }

    def odds(gateway):
        found = gateway.ask("It came on Monday.", questions).probabilities
        return [found[key] / (1 - found[key]) for key in (("noul", "noul"), ("choice", "x"), ("score", "0"))]

    noul, choice, score = odds(d1)
    with Gateway({"d1": altered_model(d1_file, tmp_path / "warm.gguf", metadata=metadata)}) as calibrated:
        assert odds(calibrated) == pytest.approx([noul**0.5, choice**2, score * 2], rel=0.02)


@pytest.mark.parametrize("family", ["laya", "lfm2-d1-omni", "lfm3-d1", "vllm-d3", "clef"])
def test_a_long_ticket_to_a_bidirectional_model_is_answered_with_default_settings(every_family, family):
    reply = every_family.ask("It is late again. " * 200, {"q": {"type": "noul"}}, model=family)
    assert reply.usage["input_tokens"] == reply.usage["prompt_tokens"] > 900
    assert "x_truncated" not in reply.json["answers"]["q"]
