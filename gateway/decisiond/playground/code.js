// The panel that shows the draft as curl or Python.

import { copy } from "./clipboard.js";
import { byId } from "./dom.js";
import { urlOf } from "./gateway.js";
import { DraftProblem, requestFor } from "./request.js";
import { SNIPPETS } from "./snippets.js";

const FILE_CHARACTERS_SHOWN = 48;

/** `current` gives the draft, the model, and whether the gateway wants a key. Returns a function that redraws. */
export function codePanel(current) {
  function snippet(showFile) {
    const { draft, model, needsKey } = current();
    const request = requestFor({ ...draft, files: draft.files.map(showFile) }, model);
    return SNIPPETS[byId("languages").querySelector(":checked").value](urlOf(request.path), request, needsKey);
  }

  function redraw() {
    byId("copied").textContent = "";
    try {
      byId("code").textContent = snippet((url) => `${url.slice(0, FILE_CHARACTERS_SHOWN)}… (Copy has the whole file)`);
      byId("copy").disabled = false;
    } catch (error) {
      if (!(error instanceof DraftProblem)) throw error;
      byId("code").textContent = error.message;
      byId("copy").disabled = true;
    }
  }

  byId("languages").addEventListener("change", redraw);
  byId("copy").addEventListener("click", async () => {
    byId("copied").textContent = (await copy(snippet((url) => url))) ? "Copied" : "The browser refused to copy";
  });
  return redraw;
}
