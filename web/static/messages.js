// Notices about an action's result, and the connection banner.

export const NO_ANSWER = "Corral did not answer. What you typed is still here.";
const NOTICE_MS = 6000;
const notices = document.getElementById("notices");
const connection = document.getElementById("connection");
let fading = setTimeout(clearNotice, NOTICE_MS);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function clearNotice() {
  clearTimeout(fading);
  notices.replaceChildren();
}

export function notify(text) {
  clearNotice();
  notices.append(element("p", "callout ok", text));
  fading = setTimeout(clearNotice, NOTICE_MS);
}

/** It stays until it is closed. */
export function notifyUntilClosed(text, kind = "bad") {
  const close = element("button", "small", "Close");
  close.addEventListener("click", clearNotice);
  clearNotice();
  notices.append(element("p", `callout ${kind}`, element("span", "", text), close));
}

/** Marks the page as stale, with a banner. With no arguments, clears that. */
export function showStale(...parts) {
  if (!parts.length && document.body.classList.contains("stale") && notices.textContent.startsWith(NO_ANSWER)) clearNotice();
  document.body.classList.toggle("stale", parts.length > 0);
  const banner = element("p", "callout bad", element("span", "", ...parts));
  if (!parts.length) connection.replaceChildren();
  else if (connection.textContent !== banner.textContent) connection.replaceChildren(banner);
}
