// The ticks in the table of workers.

document.addEventListener("morphed", update);
document.addEventListener("change", ({ target }) => {
  if (target.form?.getAttribute("id") !== "selection") return;
  if (target.name !== "ids") for (const tick of ticksOf(target.form)) tick.checked = target.checked;
  if (!target.checked && target.form.elements.all) target.form.elements.all.checked = false;
  update();
});
update();

function ticksOf(form) {
  return [...form.querySelectorAll("[name=ids]")];
}

function update() {
  const label = document.getElementById("selected");
  if (!label) return;
  const form = label.closest("form");
  const ticks = ticksOf(form);
  const isAll = form.elements.all?.checked;
  if (isAll) for (const tick of ticks) tick.checked = true;
  const ticked = ticks.filter((tick) => tick.checked).length;
  const count = isAll ? Number(form.dataset.total) : ticked;
  const text = count ? `${count.toLocaleString("en")} selected` : "Tick workers to drain or resume them";
  if (label.textContent !== text) label.textContent = text;
  for (const button of form.querySelectorAll("button")) button.disabled = !count;
  Object.assign(document.getElementById("select-page"), {
    checked: ticked === ticks.length,
    indeterminate: ticked > 0 && ticked < ticks.length,
  });
}
