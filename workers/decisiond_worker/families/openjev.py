"""OpenJev."""

from decisiond_worker.families.readouts.label_logits import LabelLogitFamily
from decisiond_worker.families.readouts.labels import create_letter_labeller


class OpenJev(LabelLogitFamily):
    name = "openjev"
    labeller = create_letter_labeller
    noul_order = "true first"
    media = ("image",)
