// Live updates by server-sent events, and a banner while they are interrupted.

import { readEvents } from "./sse.js";
import { element, showStale } from "./messages.js";
import { morph } from "./morph.js";
import { followSession, isCurrentToken } from "./session.js";

const RETRY_MS = 1500;
const POLL_MS = 1000;
// The server sends an event at least every few seconds.
const SILENCE_MS = 12000;

const main = document.getElementById("main");
let subscription = new AbortController();
let updatedAt = new Date();
let version, refusal;

document.addEventListener("visibilitychange", subscribe);

export async function subscribe() {
  subscription.abort();
  version = "";
  const { signal } = (subscription = new AbortController());
  while (main.dataset.live && !document.hidden && !signal.aborted) {
    let pause = RETRY_MS;
    try {
      pause = await withStreamLock((hasLock) => listen(main.dataset.live, signal, { isPoll: !hasLock }));
    } catch {
      if (!signal.aborted) showError("Disconnected from Corral. Trying again.");
    }
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

// A browser opens only six connections to a server, for all its windows. So one window streams, and the others poll.
// There are no locks without TLS, except on loopback, and then all of them poll.
function withStreamLock(action) {
  return navigator.locks ? navigator.locks.request("corral-live", { ifAvailable: true }, action) : action(null);
}

/** Resolves to the pause before the next request. */
async function listen(url, signal, { isPoll }) {
  const silence = new AbortController();
  let watchdog = setTimeout(() => silence.abort(), SILENCE_MS);
  const headers = { Accept: "text/event-stream", "X-Requested-With": "fetch", "X-Page-Version": version };
  if (isPoll) headers["X-Poll"] = "1";
  let pause;
  try {
    const response = await fetch(url, { headers, cache: "no-store", signal: AbortSignal.any([signal, silence.signal]) });
    if (!response.ok) return await showRefusal(response);
    for await (const event of readEvents(response)) {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => silence.abort(), SILENCE_MS);
      // The next request has the browser's current cookie, and if that is refused too, the answer says why.
      if (event.signed_out) return 0;
      if (event.csrf && !isCurrentToken(event.csrf)) await followSession();
      if (signal.aborted) return 0;
      if (event.error) showError(event.error);
      else showCurrent(event);
      pause = event.pause * 1000;
    }
  } finally {
    clearTimeout(watchdog);
  }
  if (!isPoll || !pause) throw new Error("The stream ended");
  return Math.max(pause, POLL_MS);
}

function showCurrent({ html, version: sent }) {
  if (html) morph(main, Object.assign(document.createElement("template"), { innerHTML: html }).content, { isLive: true });
  [version, refusal, updatedAt] = [sent ?? version, null, new Date()];
  showStale();
}

function showError(message) {
  showStale(element("strong", "", message), ` This page was last updated at ${updatedAt.toLocaleTimeString()}.`);
}

async function showRefusal(response) {
  const { message } = (await response.json()).error;
  if (message !== refusal && [401, 403].includes(response.status)) await followSession();
  refusal = message;
  if (response.status === 401) {
    const link = Object.assign(element("a", "", "Sign in again"), { href: location.pathname + location.search });
    showStale(element("strong", "", message), " This page no longer updates. ", link);
  } else {
    showError(message);
  }
  return RETRY_MS;
}
