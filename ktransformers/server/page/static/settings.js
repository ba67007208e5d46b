// The settings dialog. Its form is the only copy of the values, and its markup the only list of them.

import { byId } from "./dom.js";
import { asText, load, save } from "./storage.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("input, select, textarea")];

export const apiKey = () => form.elements.key.value.trim();
export const systemPrompt = () => form.elements.system.value.trim();

/** The request's fields that are not left to the model. */
export function sampling() {
  const given = [...form.elements.sampling.elements].filter((field) => field.value);
  return Object.fromEntries(given.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]));
}

/** Shows the field that is wrong, if one is. A mistyped number would otherwise count as blank. */
export function check() {
  if (form.checkValidity()) return true;
  dialog.showModal();
  return form.reportValidity();
}

export function askForKey() {
  byId("key-problem").textContent = apiKey() ? "The server refused this key." : "This server needs its API key.";
  dialog.showModal();
  form.elements.key.focus();
  form.elements.key.select();
  dialog.scrollTop = dialog.scrollHeight;
}

export function start({ onDone }) {
  restore();
  addEventListener("storage", restore); // another tab has changed them
  form.oninput = () => {
    save("localStorage", "settings", Object.fromEntries(fields.map(({ name, value }) => [name, value])));
    applyTheme();
  };
  byId("open-settings").onclick = () => dialog.showModal();
  form.onsubmit = () => {
    byId("key-problem").textContent = "";
    onDone();
  };
}

function restore() {
  const stored = load("localStorage", "settings");
  for (const field of fields) {
    field.value = asText(stored[field.name]);
    if (!field.value || !field.validity.valid) field.value = ""; // which also picks a menu's default
  }
  applyTheme();
}

function applyTheme() {
  document.documentElement.style.colorScheme = form.elements.theme.value;
}
