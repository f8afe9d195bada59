// DOM patching: only what differs from the new HTML is changed, so that focus, selection and typing survive.
// Elements are matched by id, or else by position. One marked data-own is managed by a script, and never patched.

export function morph(target, source, { isLive = false } = {}) {
  const focused = document.activeElement;
  morphChildren(target, source, isLive);
  // Moving an element takes the focus from it.
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
  document.dispatchEvent(new Event("morphed"));
}

// Not `node.id`: on a form, that can be a field of that name.
const keyOf = (node) => node.getAttribute?.("id") ?? null;

function morphChildren(target, source, isLive) {
  const wanted = [...source.childNodes];
  const keyed = new Map();
  const unkeyed = [];
  for (const node of target.childNodes) keyOf(node) ? keyed.set(keyOf(node), node) : unkeyed.push(node);

  const matches = wanted.map((node) => {
    if (keyOf(node)) return keyed.get(keyOf(node))?.nodeName === node.nodeName ? keyed.get(keyOf(node)) : null;
    const index = unkeyed.findIndex((old) => old.nodeName === node.nodeName);
    return index < 0 ? null : unkeyed.splice(index, 1)[0];
  });
  const kept = new Set(matches);
  for (const node of [...target.childNodes]) if (!kept.has(node)) node.remove();

  let next = target.firstChild;
  wanted.forEach((node, index) => {
    const placed = matches[index] ?? node;
    if (placed === next) next = next.nextSibling;
    else target.insertBefore(placed, next);
    if (placed !== node) morphNode(placed, node, isLive);
  });
}

function morphNode(target, source, isLive) {
  if (target.isEqualNode(source)) return;
  if (target.nodeType !== Node.ELEMENT_NODE) {
    target.nodeValue = source.nodeValue;
    return;
  }
  if (target.hasAttribute("data-own")) return;
  // What is shown only once stays until there is a new result.
  if (target.dataset.keep === "result" && !source.hasAttribute("data-result")) return target.removeAttribute("data-result");
  if (isLive && isKept(target)) {
    for (const part of source.querySelectorAll("[data-always-live]")) {
      const shown = document.getElementById(part.id);
      if (shown) morphChildren(shown, part, isLive);
    }
    return;
  }
  for (const name of target.getAttributeNames()) {
    if (!source.hasAttribute(name) && name !== "open") target.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) {
    if (target.getAttribute(name) !== value) target.setAttribute(name, value);
  }
  morphChildren(target, source, isLive);
  // A field that was edited and put back no longer follows its default by itself.
  if (isLive && target.matches("form[data-keep]")) target.reset();
}

// Live updates skip a data-keep element. A form is skipped only while it has the focus, an edit, an error or a result.
// Its data-always-live parts are updated all the same.
function isKept(element) {
  if (!element.hasAttribute("data-keep")) return false;
  if (element.nodeName !== "FORM" || element.querySelector(":focus, [aria-invalid], [role=alert] *, [data-result]")) return true;
  return [...element.querySelectorAll("input, textarea, select")].some(isEdited);
}

function isEdited(field) {
  if (field.type === "checkbox") return field.checked !== field.defaultChecked;
  if (field.options) return field.selectedIndex !== Math.max([...field.options].findIndex((option) => option.defaultSelected), 0);
  return field.value !== field.defaultValue;
}
