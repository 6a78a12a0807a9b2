// A heading with a button sorts its table by each cell's data-value, or else by its text. Empty values come last.
for (const button of document.querySelectorAll("th button")) {
  button.onclick = () => {
    const heading = button.parentElement,
      table = heading.closest("table");
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const cell of heading.parentElement.cells) cell.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const getValue = row => row.cells[heading.cellIndex].dataset.value ?? row.cells[heading.cellIndex].textContent;
    const compareValues = (a, b) => (a === "") - (b === "") || sign * (isNaN(a - b) ? a.localeCompare(b) : a - b);
    table.tBodies[0].append(...[...table.tBodies[0].rows].sort((a, b) => compareValues(getValue(a), getValue(b))));
  };
}
getElement("find")?.addEventListener("input", ({ target }) => {
  for (const name of document.querySelectorAll("#classes .name")) {
    name.closest("tr").hidden = !name.textContent.toLowerCase().includes(target.value.toLowerCase());
  }
});
