import { element } from "./dom.js";

/** Whether the text was copied. */
export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page on plain http has no `navigator.clipboard`.
    return copyFromSelection(text);
  }
}

function copyFromSelection(text) {
  const focused = document.activeElement;
  const holder = element("textarea.unseen", { readonly: "" });
  holder.value = text;
  document.body.append(holder);
  holder.select();
  const isCopied = document.execCommand("copy");
  holder.remove();
  focused?.focus();
  return isCopied;
}
