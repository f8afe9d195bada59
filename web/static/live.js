// Keeping the page current, and saying so when it is not.

import { readEvents } from "./events.js";
import { element, showStale } from "./messages.js";
import { morph } from "./morph.js";

const RETRY_MS = 1500;
// The server speaks at least every few seconds.
const SILENCE_MS = 12000;

const main = document.getElementById("main");
let following = new AbortController();
let currentAt = new Date();

// A browser opens only six connections to a server, so tabs in the background give theirs up.
document.addEventListener("visibilitychange", follow);

export async function follow() {
  following.abort();
  const { signal } = (following = new AbortController());
  while (main.dataset.live && !document.hidden && !signal.aborted) {
    try {
      await listen(main.dataset.live, signal);
    } catch {
      if (!signal.aborted) showTrouble("Disconnected from Corral. Trying again.");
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
  if (!response.ok) return showTrouble((await response.json()).error.message);
  for await (const { html, trouble, signed_out: isSignedOut } of readEvents(response)) {
    if (signal.aborted) return;
    if (isSignedOut) return showSignedOut();
    clearTimeout(watchdog);
    watchdog = setTimeout(() => silence.abort(), SILENCE_MS);
    if (trouble) showTrouble(trouble);
    else showCurrent(html);
  }
  throw new Error("The stream ended");
}

function showCurrent(html) {
  if (html) morph(main, Object.assign(document.createElement("template"), { innerHTML: html }).content, { isLive: true });
  currentAt = new Date();
  showStale();
}

function showTrouble(why) {
  showStale(element("strong", "", why), ` This page shows how things stood at ${currentAt.toLocaleTimeString()}.`);
}

function showSignedOut() {
  following.abort();
  const link = Object.assign(element("a", "", "Sign in again"), { href: location.pathname + location.search });
  showStale(element("strong", "", "You are signed out, so this page no longer updates. "), link);
}
