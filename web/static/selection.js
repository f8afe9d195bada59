// The selection in the table of workers. It is kept here, since rows come and go with updates, searches and paging.

const selected = new Set();
// "All that match" applies only while the filters stay as they were when it was checked.
let filtersOfAll = null;

document.addEventListener("morphed", update);
document.addEventListener("change", ({ target }) => {
  const { form } = target;
  if (form?.getAttribute("id") !== "selection") return;
  if (target.name === "all") {
    selected.clear();
    filtersOfAll = target.checked ? filtersOf(form) : null;
  } else {
    filtersOfAll = null;
    for (const box of checkboxesOf(form)) {
      if ((target.name === "ids" ? box : target).checked) selected.add(box.value);
      else selected.delete(box.value);
    }
  }
  update();
});
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.getAttribute("id") !== "selection" || filtersOfAll) return;
  formData.set("ids", [...selected].join(" "));
});
update();

function filtersOf(form) {
  return [...form.querySelectorAll("[type=hidden]")].map((field) => `${field.name}=${field.value}`).join();
}

function checkboxesOf(form) {
  return [...form.querySelectorAll("[name=ids]")];
}

function update() {
  const label = document.getElementById("selected");
  if (!label) return;
  const form = label.closest("form");
  if (filtersOfAll && (filtersOfAll !== filtersOf(form) || !form.elements.all)) filtersOfAll = null;
  const isAll = filtersOfAll !== null;
  if (form.elements.all) form.elements.all.checked = isAll;
  const boxes = checkboxesOf(form);
  for (const box of boxes) box.checked = isAll || selected.has(box.value);
  const shown = boxes.filter((box) => box.checked).length;
  const count = isAll ? Number(form.dataset.total) : selected.size;
  const elsewhere = !isAll && count > shown ? ` (${count - shown} not shown)` : "";
  const text = count ? `${count.toLocaleString("en")} selected${elsewhere}` : "Select workers to drain or resume them";
  if (label.textContent !== text) label.textContent = text;
  for (const button of form.querySelectorAll("button")) button.disabled = !count;
  Object.assign(document.getElementById("select-page"), {
    checked: shown === boxes.length,
    indeterminate: shown > 0 && shown < boxes.length,
  });
}
