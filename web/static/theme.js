// The server reads the cookie, so that no page starts in the wrong theme.

const YEAR_SECS = 365 * 86400;
const root = document.documentElement;

document.getElementById("theme").addEventListener("click", () => {
  const current = root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = current === "dark" ? "light" : "dark";
  document.cookie = `corral_theme=${root.dataset.theme}; path=/ui; max-age=${YEAR_SECS}; samesite=lax`;
});
