// What a response means, in words and numbers. It touches no element.

import { count } from "./format.js";

const REASONS = {
  cannot_take: "could not take this request",
  unavailable: "was unavailable",
  system_overloaded: "was too busy",
  deadline_exceeded: "was too slow",
  budget_exhausted: "was past this key's budget",
  permission_error: "is not open to this key",
};

const inWords = (reason) => REASONS[reason] ?? `failed (${reason})`;

export function whyThisModel(asked, reply) {
  const passed = (reply.x_passed_over ?? []).map(({ model, reason }) => `${model} ${inWords(reason)}`);
  if (passed.length) return `Route ${asked} fell back: ${passed.join(", and ")}.`;
  if (reply.x_canary) return `Route ${asked} sent this state to its canary.`;
  return reply.model === asked ? "Asked by name." : `The first target of route ${asked} that this key may use.`;
}

export function answerNotes(answer, reply) {
  const cuts = Object.entries(answer.x_truncated ?? {});
  return [
    answer.x_model && `Answered by ${answer.x_model}, because ${reply.model} was unsure.`,
    answer.x_escalation_failed && `Unsure, and the model to escalate to ${inWords(answer.x_escalation_failed)}.`,
    ...cuts.map(([part, tokens]) => `Cut to fit: ${count(tokens)} tokens (${part}).`),
  ].filter(Boolean);
}

/** In the question's order, which the parsed response has lost. */
export function outcomes(question, answer) {
  if (question.type === "noul") {
    return [{ label: "yes", probability: answer.noul }, { label: "no", probability: 1 - answer.noul }];
  }
  return question.outcomes.map(({ key, text }, level) =>
    question.type === "choice"
      ? { label: key, probability: answer.probabilities[key] }
      : { label: `${level} · ${text}`, probability: answer.probabilities[level] },
  );
}

export function winner(question, answer) {
  const probabilities = outcomes(question, answer).map(({ probability }) => probability);
  return probabilities.indexOf(Math.max(...probabilities));
}

/** Null if another server took part, since its work cannot be seen and would pass for a saving. */
export function tokenSavings(reply, localModels) {
  const models = [reply.model, ...Object.values(reply.answers).flatMap((answer) => answer.x_model ?? [])];
  const { prompt_tokens: total, computed_tokens: computed } = reply.usage;
  if (!total || !models.every((model) => localModels.includes(model))) return null;
  return { total, computed, saved: Math.max(0, total - computed) };
}
