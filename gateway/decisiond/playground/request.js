// A draft into the text of a request. It never passes through a JavaScript object, which would move keys such as "2"
// to the front and round big integers.

export class DraftProblem extends Error {}

const quoted = JSON.stringify;
const indented = (text) => text.replaceAll("\n", "\n  ");
const block = (open, lines, close) => `${open}\n  ${indented(lines.join(",\n"))}\n${close}`;
const array = (values) => block("[", values, "]");

/** Each entry is a key and JSON text. One with no text is left out. */
function object(entries) {
  return block("{", entries.filter(([, value]) => value).map(([key, value]) => `${quoted(key)}: ${value}`), "}");
}

export function requestFor(draft, model) {
  if (!draft.questions.length) throw new DraftProblem("Add a question.");
  requireDistinct(draft.questions.map(({ id }) => id), (id) => `Two questions have the id ${id}.`);
  const body = object([
    ["model", model && quoted(model)],
    ["state", stateText(draft)],
    ["questions", object(draft.questions.map((question, index) => [question.id, questionText(question, index)]))],
    ["truncate", draft.truncate && "true"],
    ["files", draft.files.length && array(draft.files.map((url) => quoted(url)))],
  ]);
  const headers = { "Content-Type": "application/json", ...(draft.fresh && { "Cache-Control": "no-cache" }) };
  return { path: "v1/systemone", headers, body };
}

function stateText({ state, isJson, files }) {
  if (files.length && !state.trim()) return "null";
  if (!isJson) return quoted(state);
  try {
    JSON.parse(state);
  } catch (error) {
    throw new DraftProblem(`The state is not JSON: ${error.message}`);
  }
  return state.trim();
}

function questionText(question, index) {
  if (!question.id) throw new DraftProblem(`Question ${index + 1} needs an id.`);
  return object([
    ["type", quoted(question.type)],
    ["instructions", question.instructions.trim() && quoted(question.instructions)],
    ["criteria", criteriaText(question)],
  ]);
}

function criteriaText({ id, type, outcomes }) {
  if (type === "noul") return null;
  const [noun, needed] = type === "choice" ? ["option", "key"] : ["level", "text"];
  if (!outcomes.length) throw new DraftProblem(`Question ${quoted(id)} has no ${noun}s.`);
  if (outcomes.some((outcome) => !outcome[needed].trim())) {
    throw new DraftProblem(`Every ${noun} of question ${quoted(id)} needs its ${needed}.`);
  }
  if (type === "score") return array(outcomes.map(({ text }) => quoted(text)));
  requireDistinct(outcomes.map(({ key }) => key), (key) => `Question ${quoted(id)} has the option ${key} twice.`);
  return object(outcomes.map(({ key, text }) => [key, quoted(text || null)]));
}

function requireDistinct(names, complaint) {
  const repeated = names.find((name, index) => name && names.indexOf(name) < index);
  if (repeated) throw new DraftProblem(complaint(quoted(repeated)));
}
