// The editor of the questions.

import { announceEdit, button, element, removeButton } from "./dom.js";

const TYPES = { noul: "Yes or no", choice: "Choice", score: "Score" };
const BLANK_OUTCOME = { key: "", text: "" };

function field(tag, label, value, attributes = {}) {
  const node = element(tag, { "aria-label": label, placeholder: label, ...attributes });
  node.value = value;
  return node;
}

const identifier = (tag, label, value) => field(tag, label, value, { spellcheck: "false", autocapitalize: "off" });

function add(list, node, selector) {
  list.append(node);
  [...node.querySelectorAll(selector)].find((each) => each.offsetParent)?.focus();
  announceEdit(list);
}

function remove(node, nextFocus) {
  node.remove();
  nextFocus.focus();
  announceEdit(nextFocus);
}

function outcomeRow({ key, text }, addButton) {
  const row = element(
    "li",
    {},
    identifier("input.key", "Option key", key),
    field("textarea.text", "Description", text, { rows: "1" }),
    removeButton("this row", () => remove(row, addButton)),
  );
  return row;
}

function questionCard({ id, type, instructions = "", outcomes = [BLANK_OUTCOME, BLANK_OUTCOME] }, addButton) {
  const options = Object.entries(TYPES).map(([value, name]) => element("option", { value }, name));
  const types = element("select.type", { "aria-label": "Type of question" }, options);
  const rows = element("ol.outcomes");
  const addRow = button("", { class: "quiet add-row" }, () => add(rows, outcomeRow(BLANK_OUTCOME, addRow), ".key, .text"));
  rows.append(...outcomes.map((outcome) => outcomeRow({ ...BLANK_OUTCOME, ...outcome }, addRow)));
  const card = element(
    "div.question",
    { role: "group", "aria-label": "Question" },
    identifier("input.id", "Question id", id),
    types,
    removeButton("this question", () => remove(card, addButton)),
    field("textarea.instructions", "Question text", instructions, { rows: "1" }),
    rows,
    addRow,
  );
  function showType() {
    card.dataset.type = types.value;
    addRow.textContent = types.value === "score" ? "+ Add a higher level" : "+ Add option";
  }
  types.value = type;
  types.addEventListener("input", showType);
  showType();
  return card;
}

function readCard(card) {
  const value = (parent, selector) => parent.querySelector(selector).value;
  return {
    id: value(card, ".id"),
    type: value(card, ".type"),
    instructions: value(card, ".instructions"),
    outcomes: [...card.querySelectorAll("li")].map((row) => ({ key: value(row, ".key"), text: value(row, ".text") })),
  };
}

/** Returns a function that reads the questions. */
export function questionEditor(list, addButton, initial) {
  const read = () => [...list.children].map(readCard);
  list.append(...initial.map((question) => questionCard(question, addButton)));
  addButton.addEventListener("click", () => {
    const taken = read().map(({ id }) => id);
    let number = taken.length + 1;
    while (taken.includes(`q${number}`)) number += 1;
    add(list, questionCard({ id: `q${number}`, type: "noul" }, addButton), ".instructions");
  });
  return read;
}
