// The fleet editor's line numbers, and a note when its difference is out of date.

import { element } from "./messages.js";

const text = document.getElementById("field-text");
const gutter = document.getElementById("line-numbers");
const numbers = gutter.appendChild(element("div", ""));
let count = 0;

function number() {
  const lines = text.value.split("\n").length;
  if (lines !== count) numbers.textContent = Array.from({ length: lines }, (_, index) => index + 1).join("\n");
  count = lines;
  numbers.style.translate = `0 ${-text.scrollTop}px`;
}

function markEdited(isEdited) {
  document.getElementById("edited-since")?.toggleAttribute("hidden", !isEdited);
}

text.addEventListener("scroll", number);
for (const type of ["input", "restored", "answered"]) text.form.addEventListener(type, number);
text.form.addEventListener("input", () => markEdited(true));
text.form.addEventListener("answered", ({ detail }) => markEdited(detail.isTyping));
number();
