"""The `runtime` and `precision` settings, and what the gateway reports about the selected runner."""

import pytest

from tests.harness import Gateway
from tests.models import tiny_model

RUNTIME_FIELDS = ("runtime", "runtime_reason", "precision", "gpu_memory_bytes")


def get_runtime_status(gateway):
    (model,) = gateway.get("/v1/status").json["models"]
    (worker,) = model["workers"]
    return {name: worker[name] for name in RUNTIME_FIELDS}


@pytest.mark.parametrize(
    ("fixture_name", "expected_runtime", "expected_precision"),
    [("d1", "llama.cpp", None), ("d1_on_torch", "torch", "fp16")],
)
def test_the_log_and_the_status_give_the_runtime_and_the_reason(
    request, fixture_name, expected_runtime, expected_precision
):
    gateway = request.getfixturevalue(fixture_name)
    status = get_runtime_status(gateway)
    assert (status["runtime"], status["precision"]) == (expected_runtime, expected_precision)
    assert status["runtime_reason"]
    (event,) = gateway.events("model_loaded")
    assert {name: event[name] for name in RUNTIME_FIELDS} == status


def test_a_cold_five_question_request_is_one_batch_on_torch(d1_on_torch):
    questions = {
        topic: {"type": "noul", "instructions": f"Is it {topic}?"} for topic in ("late", "wet", "lost", "big", "new")
    }
    before = d1_on_torch.metrics()
    usage = d1_on_torch.ask("Parcel 5150 came on a Sunday.", questions).usage
    after = d1_on_torch.metrics()
    assert after("batch_tokens_count") - before("batch_tokens_count") == 1
    assert usage["input_tokens"] / 2 < usage["computed_tokens"] < usage["prompt_tokens"]


@pytest.mark.parametrize("settings", [{"runtime": "torch"}, {"precision": "fp32"}], ids=["runtime", "precision"])
def test_requesting_torch_for_an_unsupported_family_is_a_startup_error(settings):
    error = Gateway({"m": {"source": tiny_model("laya"), **settings}}).startup_error()
    assert error.startswith("model 'm' cannot start") and "PyTorch" in error and "lfm2-d1" in error
