// One model's column of answers.

import { element } from "./dom.js";
import { answerNotes, outcomes, tokenSavings, whyThisModel, winner } from "./explain.js";
import { count, duration, percent } from "./format.js";

// Through the style object, since the page's policy forbids `style` attributes.
function fill(kind, share) {
  const node = element(`span.${kind}`);
  node.style.width = percent(share, 2);
  return node;
}

const track = (...fills) => element("div.track", { "aria-hidden": "true" }, fills);

function heading(name, aside, ...rest) {
  return element("header", {}, element("h3", {}, name), element("span.muted", {}, aside), rest);
}

function answerBlock(question, reply, isDisputed) {
  const answer = reply.answers[question.id];
  const best = winner(question, answer);
  const bars = outcomes(question, answer).map(({ label, probability }, index) =>
    element(
      index === best ? "li.best" : "li",
      {},
      element("span.label", {}, label),
      element("span.value", {}, percent(probability, 1)),
      track(fill("fill", probability)),
    ),
  );
  const figures = ["score", "confidence"].filter((name) => name in answer);
  return element(
    "section.answer",
    {},
    element(
      "header",
      {},
      element("h4", {}, question.id),
      isDisputed && element("span.badge", {}, "differs"),
      element("span.muted", {}, figures.map((name) => `${name} ${answer[name].toFixed(2)}`).join(" · ")),
    ),
    element("ul", {}, bars),
    answerNotes(answer, reply).map((note) => element("p.note", {}, note)),
  );
}

function savingsSummary({ total, computed, saved }) {
  if (!computed) return "A stored answer, so nothing was computed";
  if (!saved) return "No tokens were shared";
  const amount = element("strong", {}, `${count(saved)} of ${count(total)} tokens`);
  return ["Sharing saved ", amount, ` (${percent(saved / total)})`];
}

function tokensBlock(reply, localModels) {
  const savings = tokenSavings(reply, localModels);
  const { input_tokens: input, cost } = reply.usage;
  const price = cost === undefined ? "" : ` · USD ${cost.toFixed(6)}`;
  if (!savings) return element("footer", {}, element("p", {}, `${count(input)} input tokens${price}`));
  const parts = ["computed", "saved"].filter((part) => savings[part]);
  return element(
    "footer",
    {},
    element("p", {}, savingsSummary(savings)),
    track(...parts.map((part) => fill(part, Math.min(1, savings[part] / savings.total)))),
    element("p.legend", {}, parts.map((part) => element(`span.${part}`, {}, `${count(savings[part])} ${part}`))),
  );
}

/** A result has `asked`, and then either `problem`, or `reply` and `ms`. `disputed` lists questions. */
export function answerColumn({ asked, problem, reply, ms }, questions, disputed, localModels) {
  if (problem) return element("article", {}, heading(asked, ""), element("p.problem", { role: "alert" }, problem));
  if (!reply) return element("article", { "aria-busy": "true" }, heading(asked, "asking…"), element("div.waiting"));
  return element(
    "article",
    {},
    heading(reply.model, duration(ms), element("p.why", {}, whyThisModel(asked, reply))),
    questions.map((question) => answerBlock(question, reply, disputed.includes(question))),
    tokensBlock(reply, localModels),
  );
}
