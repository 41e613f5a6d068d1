"""Q8_0 weights as BF16: the copy and its answers."""

import gguf
import numpy as np
import pytest

from decisiond_worker.errors import ModelError
from decisiond_worker.runners.llama.bf16_conversion import convert_to_bf16, is_bf16_faster
from tests.harness import Gateway
from tests.models import flan_t5


def test_the_copy_has_the_same_values_to_within_bf16s_rounding():
    with convert_to_bf16(str(flan_t5("small"))) as path:
        stored, copy = gguf.GGUFReader(flan_t5("small")), gguf.GGUFReader(path)
    assert list(stored.fields) == list(copy.fields)
    kinds = set()
    for old, new in zip(stored.tensors, copy.tensors, strict=True):
        kinds.add((old.tensor_type.name, new.tensor_type.name))
        expected, actual = (gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in (old, new))
        assert old.name == new.name and (np.abs(actual - expected) <= np.abs(expected) * 2**-8).all()
    assert {pair for pair in kinds if pair[0] != pair[1]} == {("Q8_0", "BF16")}


def test_other_files_are_left_alone_and_a_truncated_one_is_named(d1_file, tmp_path):
    (tmp_path / "junk.gguf").write_bytes(b"GGUF" + bytes(range(99)))
    for file in (d1_file, tmp_path / "junk.gguf"):
        with convert_to_bf16(str(file)) as path:
            assert path == str(file)
    (tmp_path / "short.gguf").write_bytes(flan_t5("small").read_bytes()[:-1000])
    with (
        pytest.raises(ModelError, match=r"short\.gguf: the file is truncated"),
        convert_to_bf16(str(tmp_path / "short.gguf")),
    ):
        pass


def test_a_converted_model_answers_as_the_stored_one_does_to_within_q8s_rounding():
    models = {str(widen): {"source": flan_t5("small"), "widen": widen, "threads": 1} for widen in (True, False)}
    question = {"q": {"type": "choice", "instructions": "What is it about?", "criteria": {"food": None, "sport": None}}}
    with Gateway(models) as gateway:
        logged = {event["model"]: event["widened"] for event in gateway.events("model_loaded")}
        assert logged == {"True": is_bf16_faster(), "False": False}
        converted, stored = (gateway.ask("Fry the onions.", question, model=name).probabilities for name in models)
    assert converted == pytest.approx(stored, abs=0.03)
