"""Perplexity's Decider."""

from decisiond_worker.families.readouts.label_logits import LabelLogitFamily
from decisiond_worker.families.readouts.labels import create_code_labeller


class PplxDecider(LabelLogitFamily):
    name = "pplx-decider"
    labeller = create_code_labeller
    media = ("image",)
