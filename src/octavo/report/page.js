"use strict";
const table = document.getElementById("layers");
const headings = [...table.tHead.rows[0].cells];
const marks = [...document.querySelectorAll("[data-layer]")];

// Numbers sort from the largest at the first click, and empty cells always come last.
function sortBy(heading) {
  const cell = (row) => row.cells[heading.cellIndex];
  const rows = [...table.tBodies[0].rows];
  const isWords = rows.some((row) => cell(row).classList.contains("words"));
  const rises = heading.ariaSort ? heading.ariaSort === "descending" : isWords || !heading.cellIndex;
  const compare = (a, b) => isWords
    ? a.textContent.localeCompare(b.textContent, "en", { numeric: true })
    : a.dataset.key - b.dataset.key;
  const isEmpty = (row) => !isWords && !("key" in cell(row).dataset);
  rows.sort((a, b) => isEmpty(a) - isEmpty(b) || (rises ? 1 : -1) * compare(cell(a), cell(b)) || 0);
  table.tBodies[0].append(...rows);
  headings.forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", rises ? "ascending" : "descending");
}

// A layer's row and its dots light up together.
function pick(name) {
  marks.forEach((mark) => mark.classList.toggle("picked", mark.dataset.layer === name));
}

headings.forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
marks.forEach((mark) => mark.addEventListener("mouseenter", () => pick(mark.dataset.layer)));
document.querySelectorAll(".dot").forEach((dot) => dot.addEventListener("click", () => {
  pick(dot.dataset.layer);
  table.querySelector(".picked")?.scrollIntoView({ block: "center" });
}));
