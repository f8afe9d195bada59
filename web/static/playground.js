// A streamed chat. The conversation is stored only in this page.

import { Attachments, thumbnail } from "./attachments.js";
import { readEvents } from "./sse.js";
import { element } from "./messages.js";
import { errorMessage } from "./page.js";

const form = document.getElementById("chat");
const transcript = document.getElementById("transcript");
const { message, send, stop, clear } = form.elements;
const attachments = new Attachments(form);
let conversation = [];
let activeRequest = null;

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  await attachments.reading;
  if ((message.value.trim() || attachments.images.length) && !activeRequest) chat(message.value, attachments.take());
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
stop.addEventListener("click", () => activeRequest?.abort());
clear.addEventListener("click", () => {
  activeRequest?.abort();
  conversation = [];
  attachments.take();
  transcript.replaceChildren();
});

class Reply {
  text = element("p", "text");
  thinking = element("p", "text quiet");
  details = element("p", "hint");
  node = element("div", "turn assistant", this.thinking, this.text, this.details);
  startedAt = performance.now();

  take(event) {
    if (event.error) throw new Error(event.error.message);
    if (event.status) throw new Error(errorMessage(event.status, event.body));
    if (event.worker) {
      const href = `${document.documentElement.dataset.rootPath}/ui/workers/${event.worker.id}`;
      const link = Object.assign(element("a", "address", event.worker.url), { href });
      this.details.append("Served by ", link, ` through ${event.router}`);
    }
    const { delta, finish_reason: finish } = event.choices?.[0] ?? {};
    if (delta?.content || delta?.reasoning_content) this.firstAt ??= performance.now();
    this.thinking.append(delta?.reasoning_content ?? "");
    this.text.append(delta?.content ?? "");
    this.finish = finish ?? this.finish;
    this.tokens = event.usage?.completion_tokens ?? this.tokens;
  }

  showTimings() {
    if (!this.firstAt) return;
    const now = performance.now();
    const parts = [`First token in ${Math.round(this.firstAt - this.startedAt)} ms`];
    if (this.tokens) parts.push(`${this.tokens} ${this.tokens === 1 ? "token" : "tokens"}`);
    if (this.tokens > 1 && now > this.firstAt) {
      parts.push(`${(((this.tokens - 1) * 1000) / (now - this.firstAt)).toFixed(1)} tokens/s`);
    }
    parts.push(`${((now - this.startedAt) / 1000).toFixed(2)} s in total`);
    if (this.finish === "length") parts.push("ended at the token limit");
    this.details.append(document.createElement("br"), parts.join(" · "));
  }
}

async function chat(text, images) {
  const [history, question, reply] = [conversation, { role: "user", content: contentOf(text, images) }, new Reply()];
  transcript.append(element("div", "turn user", ...images.map(thumbnail), element("p", "text", text)), reply.node);
  message.value = "";
  setActiveRequest(new AbortController());
  try {
    for await (const event of await ask([...history, question])) withAutoScroll(() => reply.take(event));
    if (!reply.finish) throw new Error("The response was cut short.");
  } catch (error) {
    const isStopped = error.name === "AbortError";
    reply.node.append(element("p", isStopped ? "hint" : "error", isStopped ? "Stopped." : `Failed: ${error.message}`));
    if (!isStopped && !reply.text.textContent) {
      message.value ||= text;
      attachments.show([...images, ...attachments.images]);
    }
  }
  if (reply.text.textContent) history.push(question, { role: "assistant", content: reply.text.textContent });
  withAutoScroll(() => reply.showTimings());
  setActiveRequest(null);
}

function contentOf(text, images) {
  if (!images.length) return text;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text.trim() ? [...parts, { type: "text", text }] : parts;
}

async function ask(messages) {
  const { model, system, temperature, max_tokens: maxTokens, api_key: key, csrf } = form.elements;
  const request = {
    model: model.value,
    messages: system.value.trim() ? [{ role: "system", content: system.value }, ...messages] : messages,
    temperature: numberIn(temperature),
    max_tokens: numberIn(maxTokens),
    stream: true,
    stream_options: { include_usage: true },
  };
  const fields = { csrf: csrf.value, api_key: key?.value ?? "", request: JSON.stringify(request) };
  if (new Blob([fields.request]).size > form.dataset.maxBytes) {
    throw new Error("The conversation is too large to send. Remove an image, or clear it.");
  }
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  transcript.scrollTop = transcript.scrollHeight;
  const headers = { "X-Requested-With": "fetch" };
  const response = await fetch(form.action, { method: "POST", body, headers, signal: activeRequest.signal });
  if (!response.ok) throw new Error(errorMessage(response.status, await response.text()));
  return readEvents(response);
}

function numberIn(field) {
  if (!field.value.trim()) return undefined;
  if (Number.isFinite(Number(field.value))) return Number(field.value);
  field.focus();
  throw new Error(`${field.labels[0].textContent} must be a number.`);
}

function setActiveRequest(controller) {
  activeRequest = controller;
  if (document.activeElement === send || document.activeElement === stop) message.focus();
  send.disabled = Boolean(controller);
  stop.disabled = !controller;
  transcript.setAttribute("aria-busy", Boolean(controller));
}

/** Applies the change and scrolls to the end, unless the user has scrolled up. */
function withAutoScroll(change) {
  const wasAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (wasAtEnd) transcript.scrollTop = transcript.scrollHeight;
}
