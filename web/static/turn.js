// One message of the playground with its response: what is stored of them, and how they are shown.

import { thumbnail } from "./attachments.js";
import { element } from "./messages.js";
import { errorMessage, messageIn } from "./page.js";

export class Turn {
  #thinking = element("p", "text quiet");
  #answer = element("p", "text");
  #details = element("p", "hint");
  #reply = element("div", "turn assistant", this.#thinking, this.#answer, this.#details);
  #startedAt = performance.now();
  #firstAt;
  #tokens;

  /** `state` has the `text` and the `model`, and gains the response. It is plain data, so that it can be stored. */
  constructor(state, images) {
    this.state = { thinking: "", answer: "", ...state };
    this.images = images;
    this.nodes = [element("div", "turn user", ...images.map(thumbnail), element("p", "text", state.text)), this.#reply];
    this.#thinking.append(this.state.thinking);
    this.#answer.append(this.state.answer);
    this.#showDetails();
  }

  /** As the API takes it. */
  get question() {
    const { text } = this.state;
    const parts = this.images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    const content = !parts.length ? text : text.trim() ? [...parts, { type: "text", text }] : parts;
    return { role: "user", content };
  }

  take(event) {
    const { state } = this;
    if (event.body !== undefined) throw new Error(errorMessage(event.status, event.body));
    if (event.error || event.object === "error") throw new Error(messageIn(event) || JSON.stringify(event));
    if (event.router) {
      Object.assign(state, { router: event.router, worker: event.worker });
      this.#showDetails();
    }
    const { delta, finish_reason: finish } = event.choices?.[0] ?? {};
    const [thinking, answer] = [delta?.reasoning_content || delta?.reasoning || "", delta?.content || delta?.refusal || ""];
    if (thinking || answer) this.#firstAt ??= performance.now();
    this.#thinking.append(thinking);
    this.#answer.append(answer);
    Object.assign(state, { thinking: state.thinking + thinking, answer: state.answer + answer, finish: finish ?? state.finish });
    this.#tokens = event.usage?.completion_tokens ?? this.#tokens;
  }

  /** `ending` has a `note` or an `error`, or is empty. */
  end(ending) {
    Object.assign(this.state, ending, { timings: this.state.timings ?? this.#timings(), isEnded: true });
    this.#showDetails();
  }

  #timings() {
    if (!this.#firstAt) return "";
    const [now, tokens] = [performance.now(), this.#tokens];
    const parts = [`First token in ${Math.round(this.#firstAt - this.#startedAt)} ms`];
    if (tokens) parts.push(`${tokens} ${tokens === 1 ? "token" : "tokens"}`);
    if (tokens > 1 && now > this.#firstAt) parts.push(`${(((tokens - 1) * 1000) / (now - this.#firstAt)).toFixed(1)} tokens/s`);
    parts.push(`${((now - this.#startedAt) / 1000).toFixed(2)} s in total`);
    if (this.state.finish === "length") parts.push("ended at the token limit");
    return parts.join(" · ");
  }

  #showDetails() {
    const { model, worker, router, timings, note, error } = this.state;
    this.#details.replaceChildren(element("strong", "", model));
    if (worker) {
      const href = `${document.documentElement.dataset.rootPath}/ui/workers/${worker.id}`;
      const link = Object.assign(element("a", "address", worker.url), { href });
      this.#details.append(" · Served by ", link, ` through ${router}`);
    }
    if (timings) this.#details.append(document.createElement("br"), timings);
    if (note || error) this.#reply.append(element("p", error ? "error" : "hint", error ? `Failed: ${error}` : note));
  }
}
