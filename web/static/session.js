// Following a sign-in or sign-out in another window, since all of a browser's windows share one cookie.

import { notifyUntilClosed } from "./messages.js";
import { morph } from "./morph.js";

const root = document.documentElement;
const menu = document.getElementById("menu");

export function isCurrentToken(token) {
  return token === root.dataset.csrf;
}

/** Takes over the current session's menu and CSRF token. Resolves to true if they are another user's. */
export async function followSession() {
  const response = await fetch(`${root.dataset.rootPath}/ui/sign-in`, { cache: "no-store" });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const { csrf, user } = page.documentElement.dataset;
  if (!csrf) return false;
  const current = menu.querySelector("[aria-current]")?.id ?? menu.dataset.current;
  morph(menu, page.getElementById("menu"));
  menu.dataset.current = current;
  for (const link of menu.querySelectorAll("nav a")) link.ariaCurrent = link.id === current ? "page" : null;
  for (const field of document.querySelectorAll("[name=csrf]")) field.value = csrf;
  const isOtherUser = Boolean(user) && user !== root.dataset.user;
  if (isOtherUser) notifyUntilClosed(`You are now signed in as ${user}, from another window.`, "info");
  Object.assign(root.dataset, { csrf, user: user || root.dataset.user });
  return isOtherUser;
}
