// The selection in the table of workers. It is kept here, since rows come and go with updates, searches and paging.

// The selected ids or, while all that match are selected, the ids that are left out.
const ids = new Set();
// "All that match" applies only while the filters stay as they were when it was checked.
let filtersOfAll = null;
let count = 0;

document.addEventListener("morphed", update);
document.addEventListener("change", ({ target }) => {
  const { form } = target;
  if (form?.getAttribute("id") !== "selection") return;
  if (target.name === "all") {
    ids.clear();
    filtersOfAll = target.checked ? filtersOf(form) : null;
  } else {
    for (const box of target.name === "ids" ? [target] : checkboxesOf(form)) {
      if (target.checked === (filtersOfAll === null)) ids.add(box.value);
      else ids.delete(box.value);
    }
  }
  update();
});
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.getAttribute("id") !== "selection") return;
  formData.set("all", filtersOfAll === null ? "" : "true");
  formData.set(filtersOfAll === null ? "ids" : "except", [...ids].join(" "));
  if (filtersOfAll !== null) formData.set("count", count);
});
update();

function filtersOf(form) {
  return [...form.querySelectorAll("[type=hidden]:not([name=csrf])")].map((field) => `${field.name}=${field.value}`).join();
}

function checkboxesOf(form) {
  return [...form.querySelectorAll("[name=ids]")];
}

function update() {
  const label = document.getElementById("selected");
  if (!label) return;
  const form = label.closest("form");
  if (filtersOfAll !== null && (filtersOfAll !== filtersOf(form) || !form.elements.all)) {
    filtersOfAll = null;
    ids.clear();
  }
  const isAll = filtersOfAll !== null;
  const boxes = checkboxesOf(form);
  for (const box of boxes) box.checked = isAll !== ids.has(box.value);
  const shown = boxes.filter((box) => box.checked).length;
  count = isAll ? Math.max(form.dataset.total - ids.size, 0) : ids.size;
  if (form.elements.all) Object.assign(form.elements.all, { checked: isAll && !ids.size, indeterminate: isAll && ids.size > 0 });
  const elsewhere = !isAll && count > shown ? ` (${count - shown} not shown)` : "";
  const text = count ? `${count.toLocaleString("en")} selected${elsewhere}` : "Select workers to drain or resume them";
  if (label.textContent !== text) label.textContent = text;
  for (const button of form.querySelectorAll("button")) button.disabled = !count;
  Object.assign(document.getElementById("select-page"), {
    checked: shown === boxes.length,
    indeterminate: shown > 0 && shown < boxes.length,
  });
}
