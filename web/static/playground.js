// A streamed chat. The conversation is stored only in this tab.

import { Attachments } from "./attachments.js";
import { readEvents } from "./sse.js";
import { errorMessage } from "./page.js";
import { forgetImage, forgetOldImages, recall, recallImages, remember } from "./storage.js";
import { Turn } from "./turn.js";

const STORAGE_KEY = "playground";
const LEAVING_MS = 5000;
const LEFT = "Stopped, since the page was left.";
const SAVED_FIELDS = ["message", "system", "temperature", "max_tokens"];
const form = document.getElementById("chat");
const transcript = document.getElementById("transcript");
const { message, model, send, stop, clear } = form.elements;
const attachments = new Attachments(form, save);
let turns = [];
let activeRequest = null;
// False until the stored chat has been read.
let isSaving = false;
// The browser ends a page's requests as it leaves, just as if the network had failed.
let leftAt = -Infinity;

attachments.reading = restore(recall(STORAGE_KEY));
document.addEventListener("morphed", () => listModels(model.value));
document.addEventListener("signedout", () => {
  message.value = form.elements.system.value = "";
  clear.click();
});
addEventListener("beforeunload", () => (leftAt = performance.now()));
form.addEventListener("input", save);
addEventListener("pagehide", save);

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  await attachments.reading;
  if ((message.value.trim() || attachments.images.length) && !activeRequest) chat();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
stop.addEventListener("click", () => activeRequest?.abort());
clear.addEventListener("click", () => {
  const images = [...turns.flatMap((turn) => turn.images), ...attachments.images];
  turns = [];
  activeRequest?.abort();
  attachments.take();
  transcript.replaceChildren();
  images.forEach(forgetImage);
});

function save() {
  if (!isSaving) return;
  const ids = (images) => images.map(({ id }) => id);
  remember(STORAGE_KEY, {
    fields: Object.fromEntries(SAVED_FIELDS.map((name) => [name, form.elements[name].value])),
    model: model.value,
    images: ids(attachments.images),
    turns: turns.map(({ state, images }) => ({ state, images: ids(images) })),
  });
}

async function restore(saved) {
  // A link that names a model is a choice, but not when it is reloaded or gone back to.
  const isAskedFor = new URLSearchParams(location.search).has("model") && performance.getEntriesByType("navigation")[0]?.type === "navigate";
  listModels((!isAskedFor && saved?.model) || form.dataset.model);
  for (const [name, value] of Object.entries(saved?.fields ?? {})) form.elements[name].value = value;
  for (const { state, images } of saved?.turns ?? []) add(new Turn(state, await recallImages(images)));
  attachments.show(await recallImages(saved?.images ?? []));
  if (turns.length && !turns.at(-1).state.isEnded) end(turns.at(-1), { note: LEFT });
  isSaving = true;
  forgetOldImages();
}

/** The chosen model stays chosen even if the fleet has lost it, so that the conversation never moves by itself. */
function listModels(chosen) {
  const options = [...document.getElementById("models").options].map(({ text, value }) => new Option(text, value));
  if (chosen && !options.some(({ value }) => value === chosen)) options.push(new Option(`${chosen} (no worker)`, chosen));
  const describe = (list) => JSON.stringify([...list].map(({ text }) => text));
  if (describe(options) !== describe(model.options)) model.replaceChildren(...options);
  if (chosen) model.value = chosen;
}

function add(turn) {
  turns.push(turn);
  transcript.append(...turn.nodes);
  transcript.scrollTop = transcript.scrollHeight;
}

async function chat() {
  const answered = turns.filter(({ state }) => state.answer);
  const history = answered.flatMap((turn) => [turn.question, { role: "assistant", content: turn.state.answer }]);
  const turn = new Turn({ text: message.value, model: model.value }, attachments.take());
  add(turn);
  message.value = "";
  setActiveRequest(new AbortController());
  let ending = {};
  try {
    for await (const event of await ask([...history, turn.question])) withAutoScroll(() => turn.take(event));
    if (!turn.state.finish) throw new Error("The response was cut short.");
    if (!turn.state.answer) ending = { note: "The model ended before it gave an answer." };
  } catch (error) {
    // A TypeError is how fetch reports a network failure.
    const cause = error instanceof TypeError ? "Corral did not answer, or the connection broke." : error.message;
    ending = error.name === "AbortError" ? { note: "Stopped." } : { error: cause };
    if (performance.now() - leftAt < LEAVING_MS) ending = { note: LEFT };
  }
  if (turns.includes(turn)) end(turn, ending);
  setActiveRequest(null);
}

/** A message that got no answer is not part of the conversation, so it returns to the box. */
function end(turn, ending) {
  withAutoScroll(() => turn.end(ending));
  if (turn.state.answer) return;
  message.value = [turn.state.text, message.value].filter(Boolean).join("\n");
  attachments.show([...turn.images, ...attachments.images]);
}

async function ask(messages) {
  const { system, temperature, max_tokens: maxTokens, api_key: key, csrf } = form.elements;
  if (!model.value) throw new Error("There is no model to send it to.");
  const request = {
    model: model.value,
    messages: system.value.trim() ? [{ role: "system", content: system.value }, ...messages] : messages,
    temperature: numberIn(temperature, "0.7"),
    max_tokens: numberIn(maxTokens, "256"),
    stream: true,
    stream_options: { include_usage: true },
  };
  const fields = { csrf: csrf.value, api_key: key?.value ?? "", request: JSON.stringify(request) };
  if (new Blob([fields.request]).size > form.dataset.maxBytes) {
    throw new Error("The conversation is too large to send. Remove an image, or clear it.");
  }
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  const headers = { "X-Requested-With": "fetch" };
  const response = await fetch(form.action, { method: "POST", body, headers, signal: activeRequest.signal });
  if (!response.ok) throw new Error(errorMessage(response.status, await response.text()));
  return readEvents(response);
}

function numberIn(field, example) {
  if (!field.value.trim()) return undefined;
  if (Number.isFinite(Number(field.value))) return Number(field.value);
  field.focus();
  throw new Error(`${field.labels[0].textContent} must be a number, such as ${example}.`);
}

function setActiveRequest(controller) {
  activeRequest = controller;
  if (document.activeElement === send || document.activeElement === stop) message.focus();
  send.disabled = Boolean(controller);
  stop.disabled = !controller;
  transcript.setAttribute("aria-busy", Boolean(controller));
  save();
}

/** Applies the change and scrolls to the end, unless the user has scrolled up. */
function withAutoScroll(change) {
  const wasAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (wasAtEnd) transcript.scrollTop = transcript.scrollHeight;
}
