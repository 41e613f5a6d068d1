"""vLLM's d3, a bidirectional model."""

from decisiond_worker.families.readouts.label_logits import LabelLogitFamily
from decisiond_worker.families.readouts.labels import create_code_labeller
from decisiond_worker.runners.model_file import ModelRequirements


class VllmD3(LabelLogitFamily):
    name = "vllm-d3"
    requirements = ModelRequirements(requires_single_pass=True, supports_batching=False)
    labeller = create_code_labeller
    has_default_instructions = True
    supports_null_state = True
    media = ("image",)
