"""Liquid's d1-3B."""

from decisiond_worker.families.readouts.label_logits import LabelLogitFamily
from decisiond_worker.families.readouts.labels import create_d1_labeller


class Lfm2D1(LabelLogitFamily):
    name = "lfm2-d1"
    labeller = create_d1_labeller
    noul_order = "true first"
    omits_key_with_description = True
    supports_null_state = True
    media = ("image",)
