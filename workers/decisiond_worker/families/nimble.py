"""Bespoke Labs' Nimble. Every prompt lists all the request's questions, and then names one."""

from decisiond_worker.families.decision import TemplateContext
from decisiond_worker.families.readouts.label_logits import LabelLogitFamily
from decisiond_worker.families.readouts.labels import create_code_labeller
from decisiond_worker.protocol.messages import EngineRequest


class Nimble(LabelLogitFamily):
    name = "nimble"
    labeller = create_code_labeller
    joint_questions = True
    escaped_by_template = "<>"
    request_variables = LabelLogitFamily.request_variables | {"questions"}

    def _create_template_context(self, request: EngineRequest, **variables: object) -> TemplateContext:
        questions = [
            self._prepare_question(request.cache_namespace, question_id, question)[0].template_question.variables
            for question_id, question in zip(request.question_ids, request.questions, strict=True)
        ]
        return super()._create_template_context(request, questions=questions, **variables)
