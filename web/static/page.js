// Loading a page into the current document, without a navigation.

import { subscribe } from "./live.js";
import { clearNotice, NO_ANSWER, notifyUntilClosed } from "./messages.js";
import { morph } from "./morph.js";

const SLOW_MS = 5000;
const main = document.getElementById("main");

/** Resolves to one of `{isShown}`, `{location}` for a redirect, `{error, code}`, or `{}` if it was aborted. */
export async function load(url, options = {}) {
  let response, text;
  const slow = setTimeout(notifyUntilClosed, SLOW_MS, "Still waiting for Corral to answer.", "info");
  try {
    response = await fetch(url, { ...options, headers: { "X-Requested-With": "fetch" } });
    text = await response.text();
  } catch (error) {
    return error.name === "AbortError" ? {} : { error: NO_ANSWER };
  } finally {
    clearTimeout(slow);
  }
  if (response.status === 204) return { location: response.headers.get("Location") };
  const page = new DOMParser().parseFromString(text, "text/html");
  const source = response.headers.get("Content-Type")?.startsWith("text/html") && page.getElementById("main");
  if (!source) return { error: errorMessage(response.status, text), code: parsed(text)?.error?.code };
  clearNotice();
  document.title = page.title;
  main.dataset.live = source.dataset.live;
  morph(main, source);
  subscribe();
  return { isShown: true };
}

/** From a response's body. Engines and proxies each have their own shape. */
export function errorMessage(status, text) {
  const words = text.trimStart().startsWith("<") ? new DOMParser().parseFromString(text, "text/html").body.textContent : text;
  return messageIn(parsed(text)) || words.replace(/\s+/g, " ").trim().slice(0, 1000) || `The request failed with status ${status}.`;
}

export function messageIn(error) {
  if (typeof error === "string") return error;
  if (Array.isArray(error)) return error.map(messageIn).filter(Boolean).join("; ");
  const parts = error ? [error.error, error.message, error.detail, error.msg] : [];
  return parts.map(messageIn).find(Boolean);
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
