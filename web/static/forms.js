// Posting forms without leaving the page, so that a failure loses nothing that was typed.

import { notify } from "./messages.js";
import { load } from "./page.js";

const dialog = document.getElementById("confirm");
const sending = new WeakSet();

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (form.method !== "post") return;
  event.preventDefault();
  if (sending.has(form)) return;
  sending.add(form);
  try {
    const data = new FormData(form, submitter);
    if (!form.dataset.confirm || (await confirm(form.dataset.confirm, submitter.textContent))) await send(form, data);
  } finally {
    sending.delete(form);
    form.removeAttribute("aria-busy");
  }
});

document.addEventListener("change", ({ target }) => {
  if (target.hasAttribute("data-submit")) target.form.requestSubmit();
});

document.addEventListener("click", async ({ target }) => {
  if (!target.dataset.copy) return;
  const source = document.getElementById(target.dataset.copy);
  getSelection().selectAllChildren(source);
  // There is no clipboard API without TLS.
  if (navigator.clipboard) await navigator.clipboard.writeText(source.textContent);
  else document.execCommand("copy");
  notify("Copied.");
});

function confirm(question, verb) {
  dialog.querySelector("p").textContent = question;
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

async function send(form, data) {
  form.setAttribute("aria-busy", "true");
  const body = form.enctype === "multipart/form-data" ? data : new URLSearchParams(data);
  const isShown = await load(form.action, { method: "POST", body });
  // A rejected file must not be sent again with the next submit.
  for (const field of form.querySelectorAll("[type=file]")) field.value = "";
  if (!isShown) return;
  const main = document.getElementById("main");
  const invalid = main.querySelector("[aria-invalid], [role=alert]:has(*)");
  // The server echoes every field but passwords, so those are restored here after a validation error.
  const secrets = [...form.querySelectorAll("[type=password]")].map((field) => [field, field.value]);
  form.reset();
  if (invalid) for (const [field, value] of secrets) field.value = value;
  (invalid ?? main.querySelector("[data-result]") ?? main).focus();
}
