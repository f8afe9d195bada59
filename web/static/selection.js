// The selection in the table of workers. It is kept here, since rows come and go with updates, searches and paging.
// The history entry has it too, for a reload or Back.

const selected = new Set(history.state?.selected);
// What was selected as "all that match" is dropped when those filters change.
let filtersOfAll = history.state?.filtersOfAll ?? null;

document.addEventListener("morphed", update);
document.addEventListener("change", ({ target }) => {
  const { form } = target;
  if (form?.getAttribute("id") !== "selection") return;
  if (target.name === "all") {
    selected.clear();
    filtersOfAll = target.checked ? filtersOf(form) : null;
  }
  const onPage = target.name === "ids" ? [target] : checkboxesOf(form);
  for (const id of target.dataset.ids?.split(" ") ?? onPage.map((box) => box.value)) {
    if (target.checked) selected.add(id);
    else selected.delete(id);
  }
  save();
  update();
});
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.getAttribute("id") !== "selection") return;
  formData.delete("all");
  formData.set("ids", [...selected].join(" "));
});
update();

function save() {
  history.replaceState({ selected: [...selected], filtersOfAll }, "");
}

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
  if (filtersOfAll !== null && filtersOfAll !== filtersOf(form)) {
    filtersOfAll = null;
    selected.clear();
    save();
  }
  const boxes = checkboxesOf(form);
  for (const box of boxes) box.checked = selected.has(box.value);
  const [count, shown] = [selected.size, boxes.filter((box) => box.checked).length];
  const elsewhere = count > shown ? ` (${count - shown} not shown)` : "";
  const text = count ? `${count.toLocaleString("en")} selected${elsewhere}` : "Select workers to drain or resume them";
  if (label.textContent !== text) label.textContent = text;
  for (const button of form.querySelectorAll("button")) button.disabled = !count;
  showShare(document.getElementById("select-page"), boxes.map((box) => box.value));
  if (form.elements.all) showShare(form.elements.all, form.elements.all.dataset.ids.split(" "));
}

function showShare(box, ids) {
  const count = ids.filter((id) => selected.has(id)).length;
  Object.assign(box, { checked: count === ids.length, indeterminate: count > 0 && count < ids.length });
}
