// The two lists of models.

import { byId, element } from "./dom.js";

function offer(select, choices, fallback) {
  const offered = [...select.options].map(({ value, textContent }) => [value, textContent]);
  // Replacing the options would close a list that is open.
  if (JSON.stringify(offered) === JSON.stringify(choices)) return;
  const chosen = select.value;
  select.replaceChildren(...choices.map(([value, label]) => element("option", { value }, label)));
  select.value = choices.some(([value]) => value === chosen) ? chosen : fallback;
}

export function offerModels(models) {
  const choices = models.map(({ name, x_targets }) => [name, x_targets ? `${name} (route)` : name]);
  offer(byId("model"), choices, (models.find((model) => model.x_default) ?? models[0])?.name);
  offer(byId("rival"), [["", "Nothing"], ...choices], "");
}

export const chosenModels = () => [byId("model").value, byId("rival").value].filter(Boolean);
