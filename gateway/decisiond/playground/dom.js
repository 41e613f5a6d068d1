// Elements are made from nodes and strings, never from markup, so whatever a person or a server wrote stays text.

export const byId = (id) => document.getElementById(id);

/** `tag` may end in classes, as in "p.muted". Children that are null or false are left out. */
export function element(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  for (const [attribute, value] of Object.entries(attributes)) node.setAttribute(attribute, value);
  node.append(...children.flat().filter((child) => child !== null && child !== false));
  return node;
}

export function button(text, attributes, onClick) {
  const node = element("button.quiet", { type: "button", ...attributes }, text);
  node.addEventListener("click", onClick);
  return node;
}

export function removeButton(what, onClick) {
  return button("×", { class: "quiet remove", "aria-label": `Remove ${what}`, title: `Remove ${what}` }, onClick);
}

/** An empty message hides the node. The same message is not set again, or a screen reader would repeat it. */
export function showMessage(node, message) {
  if (node.textContent !== message) node.textContent = message;
  node.hidden = !message;
}

/** Tells the form of a change that was not typed. */
export function announceEdit(node) {
  node.dispatchEvent(new Event("input", { bubbles: true }));
}
