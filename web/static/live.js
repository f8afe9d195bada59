// Live updates by server-sent events, and a banner while they are interrupted.

import { readEvents } from "./sse.js";
import { element, showStale } from "./messages.js";
import { morph } from "./morph.js";

const RETRY_MS = 1500;
// The server sends an event at least every few seconds.
const SILENCE_MS = 12000;

const main = document.getElementById("main");
let subscription = new AbortController();
let updatedAt = new Date();

// A browser opens only six connections to a server, so a hidden tab closes its stream.
document.addEventListener("visibilitychange", subscribe);

export async function subscribe() {
  subscription.abort();
  const { signal } = (subscription = new AbortController());
  while (main.dataset.live && !document.hidden && !signal.aborted) {
    try {
      await listen(main.dataset.live, signal);
    } catch {
      if (!signal.aborted) showError("Disconnected from Corral. Trying again.");
    }
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

async function listen(url, signal) {
  const silence = new AbortController();
  let watchdog = setTimeout(() => silence.abort(), SILENCE_MS);
  const headers = { Accept: "text/event-stream", "X-Requested-With": "fetch" };
  const response = await fetch(url, { headers, cache: "no-store", signal: AbortSignal.any([signal, silence.signal]) });
  if (response.status === 401) return showSignedOut();
  if (!response.ok) return showError((await response.json()).error.message);
  for await (const { html, error, signed_out: isSignedOut } of readEvents(response)) {
    if (signal.aborted) return;
    if (isSignedOut) return showSignedOut();
    clearTimeout(watchdog);
    watchdog = setTimeout(() => silence.abort(), SILENCE_MS);
    if (error) showError(error);
    else showCurrent(html);
  }
  throw new Error("The stream ended");
}

function showCurrent(html) {
  if (html) morph(main, Object.assign(document.createElement("template"), { innerHTML: html }).content, { isLive: true });
  updatedAt = new Date();
  showStale();
}

function showError(message) {
  showStale(element("strong", "", message), ` This page was last updated at ${updatedAt.toLocaleTimeString()}.`);
}

function showSignedOut() {
  subscription.abort();
  const link = Object.assign(element("a", "", "Sign in again"), { href: location.pathname + location.search });
  showStale(element("strong", "", "You are signed out, so this page no longer updates. "), link);
}
