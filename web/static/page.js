// Loading a page into the current document, without a navigation.

import { subscribe } from "./live.js";
import { clearNotice, notifyError } from "./messages.js";
import { morph } from "./morph.js";

const main = document.getElementById("main");

/** Resolves to true if the response was a page and is now shown. */
export async function load(url, options = {}) {
  let response, text;
  try {
    response = await fetch(url, { ...options, headers: { "X-Requested-With": "fetch" } });
    text = await response.text();
  } catch (error) {
    if (error.name !== "AbortError") notifyError("Corral did not answer. What you typed is still here.");
    return false;
  }
  if (response.status === 204) {
    location.assign(response.headers.get("Location"));
    return false;
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  const source = response.headers.get("Content-Type")?.startsWith("text/html") && page.getElementById("main");
  if (!source) {
    notifyError(errorMessage(response.status, text));
    return false;
  }
  clearNotice();
  document.title = page.title;
  main.dataset.live = source.dataset.live;
  morph(main, source);
  subscribe();
  return true;
}

export function errorMessage(status, text) {
  try {
    return JSON.parse(text).error.message;
  } catch {
    return `The request failed with status ${status}.`;
  }
}
