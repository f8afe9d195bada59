// Keeping what was typed into a form across a reload, Back, or signing in again. Drafts end with their tab.

import { element } from "./messages.js";
import { forget, recall, remember } from "./storage.js";

// Never passwords, nor a box that consents to harm. `seen` is what the form's edits are relative to.
const SAVED = "textarea, select, [type=text], [type=checkbox]:not([data-consent]), [name=seen]";
const known = new WeakSet();

const keyOf = (form) => `draft ${form.dataset.draft} ${location.pathname} ${form.action}`;
const fieldsOf = (form) => [...form.querySelectorAll(SAVED)].filter((field) => !field.matches(":disabled"));
const valueOf = (field) => (field.type === "checkbox" ? field.checked : field.value);

export function saveDraft(form) {
  if (!form?.hasAttribute("data-keep")) return;
  remember(keyOf(form), Object.fromEntries(fieldsOf(form).map((field) => [field.name, valueOf(field)])));
}

export function hasDraft(form) {
  return recall(keyOf(form)) !== null;
}

export function dropDraft(form) {
  forget(keyOf(form));
}

document.addEventListener("input", ({ target }) => saveDraft(target.form));
document.addEventListener("click", ({ target }) => {
  if (target.matches("form [data-cancel]")) dropDraft(target.closest("form"));
});
document.addEventListener("morphed", restoreNewForms);
restoreNewForms();

function restoreNewForms() {
  for (const form of document.querySelectorAll("form[data-keep]")) {
    if (!known.has(form)) restore(form, recall(keyOf(form)) ?? {});
    known.add(form);
  }
}

function restore(form, draft) {
  const changed = fieldsOf(form).filter((field) => field.name in draft && draft[field.name] !== valueOf(field));
  if (changed.every((field) => field.name === "seen")) return;
  const isOutdated = changed.some((field) => field.name === "seen");
  for (const field of changed) field[field.type === "checkbox" ? "checked" : "value"] = draft[field.name];
  const discard = Object.assign(element("button", "small", "Discard it"), { type: "button" });
  discard.addEventListener("click", () => {
    dropDraft(form);
    location.reload();
  });
  const text = `This is the draft that you left here.${isOutdated ? " It lacks what has been changed since." : ""}`;
  const note = element("p", `callout ${isOutdated ? "warn" : "info"}`, element("span", "", text), discard);
  form.querySelector("[role=alert]").append(note);
  form.closest("details")?.setAttribute("open", "");
  form.dispatchEvent(new Event("restored", { bubbles: true }));
}
