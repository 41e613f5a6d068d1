"""vLLM's Decision 2. It is causal, and a head compares the prompt's last token with the last token of each option."""

from collections.abc import Iterator
from functools import partial

from decisiond_worker.errors import UnsupportedInputError
from decisiond_worker.families.base import ScoringTask, map_questions
from decisiond_worker.families.readouts.spans import SpanFamily
from decisiond_worker.prompt import Prompt
from decisiond_worker.prompts import sentinels
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import Question
from decisiond_worker.runners.model_file import MAX_HEAD_TOKENS, ModelRequirements, OutputKind, SpanKind


class VllmDecision2(SpanFamily):
    name = "vllm-decision2"
    requirements = ModelRequirements(OutputKind.HEAD, supports_batching=False)
    noul_order = "as sent"

    def _create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]:
        template_context = self._create_template_context(request)
        prefix = self._create_state_prefix(template_context)

        def create_task(question_id: str, question: Question) -> ScoringTask:
            template_question = self._create_template_question(question_id, question)
            prefix_text, *segments = template_context.render(questions=[template_question.variables]).split(
                sentinels.SEPARATOR
            )
            option_tokens, spans = self._tokenize_spans(request.cache_namespace, segments, [template_question])
            if len(option_tokens) > MAX_HEAD_TOKENS:
                reason = (
                    f"the options have {len(option_tokens)} tokens and the limit is {MAX_HEAD_TOKENS}; shorten them"
                )
                raise UnsupportedInputError("max_tokens_exceeded", reason)
            tokenized = prefix.tokenize_prompt(prefix_text, num_reserved_tokens=len(option_tokens))
            tokens = tokenized.tokens + option_tokens
            prompt = Prompt(
                tokens,
                self._create_head_output(tokens, [template_question]),
                template_prefix_length=tokenized.template_prefix_length,
                cache_breakpoints=tokenized.cache_breakpoints,
                segment_ids=spans.rjust(len(tokens), b"\0"),
                single_pass_start=len(tokenized.tokens) + spans.index(SpanKind.OPTION),
            )
            readout = partial(self._compute_head_probabilities, template_context, [template_question])
            return ScoringTask(
                [prompt],
                readout,
                tokenized.num_prefix_tokens,
                len(tokens) - tokenized.num_prefix_tokens,
                tokenized.truncated_token_counts,
            )

        return map_questions(request, create_task)
