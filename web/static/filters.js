// Searching, filtering, sorting and paging without a reload. The URL always matches what is shown.

import { notifyUntilClosed } from "./messages.js";
import { load } from "./page.js";

const TYPING_PAUSE_MS = 200;
let loading = new AbortController();
let typing;

export async function show(url) {
  clearTimeout(typing);
  loading.abort();
  loading = new AbortController();
  const { isShown, error } = await load(url, { signal: loading.signal });
  if (isShown) history.replaceState(history.state, "", url);
  if (error) notifyUntilClosed(error);
}

function filter(form) {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  show(query.size ? `${form.action}?${query}` : form.action);
}

document.addEventListener("input", ({ target }) => {
  if (!target.form?.hasAttribute("data-filter")) return;
  clearTimeout(typing);
  typing = setTimeout(filter, target.type === "search" ? TYPING_PAUSE_MS : 0, target.form);
});

document.addEventListener("submit", (event) => {
  if (!event.target.hasAttribute("data-filter")) return;
  event.preventDefault();
  filter(event.target);
});

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-in-place]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  show(link.href);
});
