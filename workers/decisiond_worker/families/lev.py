"""lev. A noul is a rating from 0 to 8. A choice is scored in both option orders, to cancel position bias."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from decisiond_worker.families.decision import TemplateContext, TemplateQuestion
from decisiond_worker.families.readouts.label_logits import LabelLogitFamily
from decisiond_worker.families.readouts.labels import Labels, create_code_labeller
from decisiond_worker.protocol.types import Question
from decisiond_worker.scores import compute_softmax

_RATINGS = tuple(rating / 8 for rating in range(9))


class Lev(LabelLogitFamily):
    name = "lev"
    labeller = create_code_labeller
    sorts_keys = True

    @staticmethod
    def _get_temperature_bucket(num_options: int) -> str:
        return "small" if num_options <= 8 else "mid" if num_options <= 26 else "large"

    def _create_variants(self, template_question: TemplateQuestion) -> list[TemplateQuestion]:
        if template_question.type != "choice" or len(template_question.order) == 1:
            return [template_question]
        reversed_options = [dict(option) for option in reversed(template_question.variables["options"])]
        return [
            template_question,
            replace(
                template_question,
                order=template_question.order[::-1],
                variables=template_question.variables | {"options": reversed_options},
            ),
        ]

    def _assign_labels(self, question: Question, template_question: TemplateQuestion) -> Labels:
        # The prompt asks for a digit, but the model was trained to give its rating at the first nine labels.
        return (
            self._labeller("score", ("",) * len(_RATINGS))
            if template_question.type == "noul"
            else super()._assign_labels(question, template_question)
        )

    def _compute_probabilities(
        self, template_context: TemplateContext, template_question: TemplateQuestion, logits: Sequence[float]
    ) -> list[float]:
        if template_question.type != "noul":
            return super()._compute_probabilities(template_context, template_question, logits)
        rating_probabilities = compute_softmax(self._calibrate_logits(template_context, template_question, logits))
        true_probability = math.sumprod(rating_probabilities, _RATINGS)
        return [(1 - true_probability, true_probability)[index] for index in template_question.order]
