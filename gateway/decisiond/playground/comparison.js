// Asks one model or two, and shows each column as it arrives.

import { answerColumn } from "./answers.js";
import { byId } from "./dom.js";
import { winner } from "./explain.js";
import { call, CallFailed } from "./gateway.js";
import { requestFor } from "./request.js";

let latest = new AbortController();

function disputedQuestions(questions, replies) {
  const winners = (question) => new Set(replies.map((reply) => winner(question, reply.answers[question.id])));
  return questions.filter((question) => winners(question).size > 1);
}

function verdict(results, questions, disputed) {
  if (results.some(({ reply, problem }) => !reply && !problem)) return "Asking…";
  if (results.some(({ problem }) => problem)) return results.some(({ reply }) => reply) ? "One model failed" : "Failed";
  if (results.length === 1) return "Answered";
  return `They agree on ${questions.length - disputed.length} of ${questions.length}`;
}

function show(results, questions, localModels) {
  const disputed = disputedQuestions(questions, results.flatMap(({ reply }) => reply ?? []));
  const columns = byId("answers");
  columns.style.setProperty("--rows", questions.length + 2);
  columns.replaceChildren(...results.map((result) => answerColumn(result, questions, disputed, localModels)));
  byId("verdict").textContent = verdict(results, questions, disputed);
}

/** Throws DraftProblem before anything is sent. An earlier call is given up, so its answers cannot land on these. */
export function askModels(draft, models, localModels) {
  const requests = models.map((model) => requestFor(draft, model));
  latest.abort();
  latest = new AbortController();
  const { signal } = latest;
  const results = models.map((asked) => ({ asked }));
  show(results, draft.questions, localModels);
  requests.forEach(async ({ path, headers, body }, index) => {
    const started = performance.now();
    try {
      results[index].reply = await call(path, { method: "POST", headers, body, signal });
      results[index].ms = performance.now() - started;
    } catch (error) {
      if (!(error instanceof CallFailed)) throw error;
      results[index].problem = error.message;
    }
    if (!signal.aborted) show(results, draft.questions, localModels);
  });
}
