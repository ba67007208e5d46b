// The box that the user writes in, with its buttons and keys.

import { byId } from "./dom.js";
import { following } from "./scrolling.js";

const box = byId("draft");
const isTouched = matchMedia("(pointer: coarse)"); // there, the keyboard has no Shift+Enter and hides half the page

// Safari ends a composition before its last key arrives, and marks that key only by this code.
const isComposing = (event) => event.isComposing || event.keyCode === 229;

export const draft = () => box.value;

export function setDraft(text) {
  box.value = text;
  fit();
}

export function focus() {
  if (!isTouched.matches) box.focus();
}

export function setBusy(isBusy) {
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
}

export function start({ onSend, onStop }) {
  box.oninput = fit;
  addEventListener("resize", fit);
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event) || isTouched.matches) return;
    event.preventDefault();
    onSend();
  };
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    onSend();
  };
  byId("stop").onclick = () => {
    onStop();
    focus();
  };
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !isComposing(event) && !document.querySelector("dialog[open]")) onStop();
  });
}

function fit() {
  following(() => {
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight}px`;
  });
}
