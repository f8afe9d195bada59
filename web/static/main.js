// The entry point. Pages work as plain HTML; these modules add live updates and avoid reloads.

import "./drafts.js";
import "./filters.js";
import "./forms.js";
import "./selection.js";
import { subscribe } from "./live.js";

const YEAR_SECS = 365 * 86400;
const root = document.documentElement;

subscribe();

// The theme is kept in a cookie, so that the server renders each page in it from the start.
document.addEventListener("click", ({ target }) => {
  if (target.id !== "theme") return;
  const current = root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = current === "dark" ? "light" : "dark";
  const path = `${root.dataset.rootPath}/ui`;
  document.cookie = `corral_theme=${root.dataset.theme}; path=${path}; max-age=${YEAR_SECS}; samesite=lax`;
});
