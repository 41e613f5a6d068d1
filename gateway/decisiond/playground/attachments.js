// Pictures and clips: picked, dropped anywhere on the page, or pasted. The gateway judges what a file is.

import { announceEdit, element, removeButton } from "./dom.js";

// Three quarters of the gateway's limit on a body, since base64 adds a third.
const MOST_MIB = 30;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    if (!file.size) return reject(new Error("it is empty"));
    if (file.size > MOST_MIB * 2 ** 20) return reject(new Error(`it is larger than ${MOST_MIB} MiB`));
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function preview(file, src) {
  if (file.type.startsWith("image/")) return element("img", { src, alt: "" });
  return file.type.startsWith("audio/") && element("audio", { src, controls: "", "aria-label": file.name });
}

export function attachments(list, picker, onProblem) {
  const urls = new Map();
  let reading = Promise.resolve();

  async function attach(file) {
    const url = await dataUrl(file);
    const detach = () => {
      urls.delete(item);
      item.remove();
      picker.focus();
      announceEdit(list);
    };
    const item = element("li", {}, preview(file, url), element("span", {}, file.name), removeButton(file.name, detach));
    urls.set(item, url);
    list.append(item);
    announceEdit(list);
  }

  // One after another, because the model is shown them in order.
  function take(files) {
    for (const file of files) {
      const complain = (error) => onProblem(`${file.name} was not added: ${error.message}`);
      reading = reading.then(() => attach(file)).catch(complain);
    }
  }

  picker.addEventListener("change", () => {
    take([...picker.files]);
    picker.value = "";
  });
  document.addEventListener("paste", ({ clipboardData }) => {
    // Office programs put a picture of the copied text beside the text itself.
    if (!clipboardData.types.includes("text/plain")) take([...clipboardData.files]);
  });
  for (const name of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dragging", name === "dragover");
      if (name === "drop") take([...event.dataTransfer.files]);
    });
  }
  return { urls: () => [...urls.values()], whenRead: () => reading };
}
