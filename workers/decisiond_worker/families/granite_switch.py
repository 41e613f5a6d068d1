"""IBM's Granite Switch. A control token in its template activates the decision adapter."""

from typing import Any

from decisiond_worker.families.readouts.label_logits import LabelLogitFamily
from decisiond_worker.families.readouts.labels import create_code_labeller
from decisiond_worker.protocol.types import Question, is_blank


class GraniteSwitch(LabelLogitFamily):
    name = "granite-switch"
    labeller = create_code_labeller
    noul_order = "true first"

    def _format_description(self, question: Question, key: str, description: Any) -> Any:
        # The template never renders a key, so an option with no description would be a blank line.
        return self._format_content(key if is_blank(description) and question.type != "noul" else description)
