// Joins the parts of the page.

import { attachments } from "./attachments.js";
import { codePanel } from "./code.js";
import { askModels } from "./comparison.js";
import { byId, showMessage } from "./dom.js";
import { EXAMPLE } from "./example.js";
import { useKey } from "./gateway.js";
import { chosenModels, offerModels } from "./pickers.js";
import { poolRow } from "./pools.js";
import { questionEditor } from "./questions.js";
import { DraftProblem } from "./request.js";
import { watchGateway } from "./watch.js";

const form = byId("request");
const showProblem = (message) => showMessage(byId("draft-problem"), message);
const readQuestions = questionEditor(byId("questions"), byId("add-question"), EXAMPLE.questions);
const files = attachments(byId("attachments"), byId("files"), showProblem);
let localModels = [];
let needsKey = false;

function readDraft() {
  return {
    state: byId("state").value,
    isJson: form.elements.format.value === "json",
    files: files.urls(),
    questions: readQuestions(),
    truncate: byId("truncate").checked,
    fresh: byId("fresh").checked,
  };
}

async function ask() {
  await files.whenRead();
  try {
    if (!chosenModels().length) throw new DraftProblem(byId("notice").textContent || "There is no model to ask.");
    askModels(readDraft(), chosenModels(), localModels);
  } catch (error) {
    if (!(error instanceof DraftProblem)) throw error;
    showProblem(error.message);
    return;
  }
  showProblem("");
  const { top } = byId("answers-panel").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) byId("answers-panel").scrollIntoView();
}

function showGateway(status, models) {
  localModels = status.models.filter(({ kind }) => kind === "local").map(({ name }) => name);
  offerModels(models);
  const descriptions = new Map(models.map(({ name, description }) => [name, description]));
  byId("pools").replaceChildren(...status.models.map((model) => poolRow(model, descriptions.get(model.name))));
  byId("pools-state").textContent = "Live";
  showMessage(byId("notice"), "");
  redrawCode();
}

function showFailure(error) {
  byId("pools").replaceChildren();
  byId("pools-state").textContent = "Not connected";
  showMessage(byId("notice"), error.message);
  if (!error.needsKey) return;
  needsKey = true;
  offerModels([]);
  byId("key-form").hidden = false;
  byId("key").focus();
  redrawCode();
}

const redrawCode = codePanel(() => ({ draft: readDraft(), model: chosenModels()[0], needsKey }));
const reconnect = watchGateway(showGateway, showFailure);

byId("state").value = EXAMPLE.state;
redrawCode();
form.addEventListener("input", redrawCode);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  form.requestSubmit();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  showProblem("");
  reconnect();
});
