"""One model as routes see it: behind the answer cache, with its answers counted."""

from decisiond import formulas
from decisiond.backends.base import Backend, Terms
from decisiond.decisions import FORCED_ANSWER, Decision, DecisionRequest, HostedQuestion, Usage
from decisiond.errors import DeadlineExceeded
from decisiond.metrics import AnswerMetrics
from decisiond.routing.cache import AnswerCache


class Target:
    def __init__(self, backend: Backend, cache: AnswerCache) -> None:
        self.name = backend.name
        self.backend = backend
        self._cache = cache
        self._metrics = AnswerMetrics(backend.name)

    async def decide(self, request: DecisionRequest, terms: Terms) -> Decision:
        # Beside others, a question with one option still goes to the model: a joint family's answers depend on it.
        if {len(question.keys) for question in request.questions} == {1}:
            return Decision(self.name, [FORCED_ANSWER] * len(request.questions), Usage())
        metrics = self._metrics
        try:
            if request.use_cache and not terms.is_shadow:
                decision, hits = await self._cache.decide(self.backend, request, terms)
                metrics.cache_hits.inc(hits)
                metrics.cache_misses.inc(len(request.questions) - hits)
            else:
                decision = await self.backend.decide(request, terms)
        except TimeoutError:
            raise DeadlineExceeded(f"Model {self.name!r} did not answer in time") from None
        self._count(request, decision, is_served=not terms.is_shadow)
        return decision

    def _count(self, request: DecisionRequest, decision: Decision, is_served: bool) -> None:
        metrics = self._metrics
        if is_served:
            metrics.input_tokens.inc(decision.usage.input_tokens)
            metrics.prompt_tokens.inc(decision.usage.prompt_tokens)
        for question, answer in zip(request.questions, decision.answers, strict=True):
            kind = question.type if question.keys else "hosted" if isinstance(question, HostedQuestion) else "schema"
            if question.keys:
                metrics.confidence[kind].observe(formulas.confidence(kind, answer.probabilities))
            if is_served:
                metrics.questions[kind].inc()
