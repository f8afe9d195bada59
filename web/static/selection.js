// The ticks in the table of workers. They are kept here, since rows come and go with updates, searches and paging.

const selected = new Set();
// "All that match" holds only for the filters under which it was ticked.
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
    for (const tick of ticksOf(form)) {
      if ((target.name === "ids" ? tick : target).checked) selected.add(tick.value);
      else selected.delete(tick.value);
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

function ticksOf(form) {
  return [...form.querySelectorAll("[name=ids]")];
}

function update() {
  const label = document.getElementById("selected");
  if (!label) return;
  const form = label.closest("form");
  if (filtersOfAll && (filtersOfAll !== filtersOf(form) || !form.elements.all)) filtersOfAll = null;
  const isAll = filtersOfAll !== null;
  if (form.elements.all) form.elements.all.checked = isAll;
  const ticks = ticksOf(form);
  for (const tick of ticks) tick.checked = isAll || selected.has(tick.value);
  const shown = ticks.filter((tick) => tick.checked).length;
  const count = isAll ? Number(form.dataset.total) : selected.size;
  const elsewhere = !isAll && count > shown ? ` (${count - shown} not shown)` : "";
  const text = count ? `${count.toLocaleString("en")} selected${elsewhere}` : "Tick workers to drain or resume them";
  if (label.textContent !== text) label.textContent = text;
  for (const button of form.querySelectorAll("button")) button.disabled = !count;
  Object.assign(document.getElementById("select-page"), {
    checked: shown === ticks.length,
    indeterminate: shown > 0 && shown < ticks.length,
  });
}
