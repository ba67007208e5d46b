// Buttons that copy to the clipboard.

import { element } from "./dom.js";

export function copyButton(getText) {
  const button = element("button", { type: "button" }, ["Copy"]);
  button.onclick = async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Could not copy";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyBySelecting(text); // over plain HTTP, only localhost has `navigator.clipboard`
  }
}

function copyBySelecting(text) {
  const focused = document.activeElement;
  const box = element("textarea", { className: "unseen", value: text, readOnly: true });
  document.body.append(box);
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  focused.focus({ preventScroll: true });
  return isCopied;
}
