// The models' live figures.

import { element } from "./dom.js";
import { count, percent } from "./format.js";

function hitRate({ hits, lookups }) {
  return lookups ? `${percent(hits / lookups)} of ${count(lookups)}` : "–";
}

function figure(name, value) {
  return element("div", {}, element("dt", {}, name), element("dd", {}, value));
}

function localFigures({ state: modelState, workers, queue, prefix_cache }) {
  const chips = workers.map(({ device, state }) =>
    element("span.chip", {}, [state, "unloaded"].includes(modelState) ? device : `${device} ${state}`),
  );
  return [
    figure("Workers", chips),
    figure("Queue", count(queue.requests)),
    figure("Prefix hits", hitRate(prefix_cache)),
  ];
}

function hostedFigures({ provider, breaker }) {
  return [figure("Provider", provider), figure("Breaker", breaker)];
}

export function poolRow(model, description) {
  const state = element("span.state", { "data-state": model.state }, model.state);
  return element(
    "li",
    {},
    element("div", {}, element("h3", {}, model.name), state),
    element(
      "dl",
      {},
      model.kind === "local" ? localFigures(model) : hostedFigures(model),
      figure("Answer hits", hitRate(model.answer_cache)),
    ),
    description ? element("p.muted", {}, description) : null,
  );
}
