// Posting forms without leaving the page, so that a failure loses nothing that was typed.

import { dropDraft, hasDraft, saveDraft } from "./drafts.js";
import { show } from "./filters.js";
import { notify, notifyUntilClosed } from "./messages.js";
import { load } from "./page.js";
import { followSession } from "./session.js";
import { forgetInEveryTab } from "./storage.js";

const dialog = document.getElementById("confirm");
const main = document.getElementById("main");
const sending = new WeakSet();
// True while a form's response is shown as a page of its own, under the address of the page that had the form.
let isOnNextPage = false;

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (form.method !== "post") return;
  event.preventDefault();
  if (sending.has(form)) return;
  sending.add(form);
  try {
    // Read before the question, so that what is sent is what was asked about.
    const data = new FormData(form, submitter);
    const question = submitter?.dataset.confirm ?? form.dataset.confirm ?? form.querySelector("[data-confirm]:checked")?.dataset.confirm;
    if (!question || (await confirm(question, submitter.textContent))) await send(form, data);
  } finally {
    sending.delete(form);
    form.removeAttribute("aria-busy");
  }
});

document.addEventListener("change", ({ target }) => {
  if (target.hasAttribute("data-submit") && target.value) target.form.requestSubmit();
});

document.addEventListener("click", async (event) => {
  const { target } = event;
  if (isOnNextPage && target.hasAttribute("data-cancel")) {
    event.preventDefault();
    history.back();
  }
  if (!target.dataset.copy) return;
  const source = document.getElementById(target.dataset.copy);
  getSelection().selectAllChildren(source);
  // There is no clipboard API without TLS.
  if (navigator.clipboard) await navigator.clipboard.writeText(source.textContent);
  else document.execCommand("copy");
  notify("Copied.");
});

addEventListener("popstate", () => {
  if (isOnNextPage) show(location.href);
  isOnNextPage = false;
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
  const fields = [...form.querySelectorAll("textarea, select, input:not([type=hidden], [type=file])")];
  const edited = new Set();
  const noteEdit = ({ target }) => fields.includes(target) && edited.add(target);
  form.addEventListener("input", noteEdit);
  const result = await post(form, data);
  form.removeEventListener("input", noteEdit);
  // A rejected file must not be sent again with the next submit.
  for (const field of form.querySelectorAll("[type=file]")) field.value = "";
  if (result.error) notifyUntilClosed(result.error);
  if (result.location) await leave(form, result.location, { isSaved: !edited.size });
  if (result.isShown) showResult(form, fields.filter((field) => !edited.has(field)), { isTyping: edited.size > 0 });
}

async function post(form, data) {
  const attempt = () => {
    const body = form.enctype === "multipart/form-data" ? data : new URLSearchParams(data);
    return load(form.action, { method: "POST", body });
  };
  const result = await attempt();
  if (result.code !== "bad_csrf_token") return result;
  // Another window has signed in or out. Nothing is done in another user's name without asking again.
  const isOtherUser = await followSession().catch(() => false);
  const { csrf, user } = document.documentElement.dataset;
  if (isOtherUser && !/\/sign-(in|out)$/.test(form.action)) {
    return { error: `Nothing was sent, since you are now signed in as ${user}. Send it again to act as ${user}.` };
  }
  data.set("csrf", csrf);
  return attempt();
}

async function leave(form, url, { isSaved }) {
  if (isSaved) dropDraft(form);
  if (form.action.endsWith("/sign-out")) await forgetInEveryTab();
  if (isOnNextPage) location.replace(url);
  else location.assign(url);
}

function showResult(form, unedited, { isTyping }) {
  const invalid = main.querySelector("[aria-invalid], [role=alert]:has(*)");
  if (form.hasAttribute("data-next-page")) {
    history.pushState(history.state, "", location.href);
    isOnNextPage = true;
    scrollTo(0, 0);
  } else {
    // The server echoes every field but passwords, which stay after a validation error.
    for (const field of unedited) if (field.type !== "password" || !invalid) takeEchoedValue(field);
    if (!(invalid || isTyping || form.querySelector("[data-result]"))) dropDraft(form);
    else if (hasDraft(form)) saveDraft(form);
    form.dispatchEvent(new CustomEvent("answered", { bubbles: true, detail: { isTyping } }));
  }
  if (!isTyping) (invalid ?? main.querySelector("[data-result]") ?? main).focus();
}

function takeEchoedValue(field) {
  if (field.type === "checkbox") field.checked = field.defaultChecked;
  else if (field.options) field.selectedIndex = Math.max([...field.options].findIndex((one) => one.defaultSelected), 0);
  else if (field.value !== field.defaultValue) field.value = field.defaultValue;
}
