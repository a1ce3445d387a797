// Turns the headers of the sites' table into buttons that sort it. Missing values stay last.
for (const table of document.querySelectorAll("table.sites")) {
  const headers = [...table.tHead.rows[0].cells];
  const collator = new Intl.Collator(undefined, { numeric: true });
  headers.forEach((header, index) => {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    button.addEventListener("click", () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const compareRows = (...rows) => {
        const cells = rows.map((row) => row.cells[index]);
        const [first, second] = cells.map((cell) => Number(cell.dataset.value));
        if (isNaN(first) && isNaN(second)) {
          return sign * collator.compare(cells[0].textContent, cells[1].textContent);
        }
        return isNaN(first) - isNaN(second) || sign * (first - second);
      };
      table.tBodies[0].append(...[...table.tBodies[0].rows].sort(compareRows));
    });
  });
}
