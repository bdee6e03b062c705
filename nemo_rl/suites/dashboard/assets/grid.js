// Recipes by night. The grid is one stop for the Tab key, and the arrow keys move within it.

const COLUMNS = 35;
const STATE_OF_LETTER = Object.fromEntries(Object.entries(STATES).map(([state, { letter }]) => [letter, state]));

function cell(recipe, column, selected) {
  const letter = recipe.cells[column];
  if (letter === ".") return html("span", { class: "cell none" });
  const [key, usual] = OVERVIEW.columns[column];
  const commit = recipe.commits[key] ?? usual;
  const state = STATE_OF_LETTER[letter.toLowerCase()];
  const reconfigured = letter !== letter.toLowerCase();
  const older = recipe.older.includes(key);
  const words = [nightOf(key), STATES[state].label, reconfigured && "new config", shortCommit(commit), older && "an older commit"];
  const label = words.filter(Boolean).join(" · ");
  return html("a", {
    class: `cell ${state}${reconfigured ? " reconfigured" : ""}${older ? " older" : ""}`,
    href: link({ recipe: recipe.name, run: key }),
    title: label,
    "aria-label": label,
    "aria-current": key === selected && "true",
    "data-column": column,
    tabindex: -1,
  }, STATES[state].mark);
}

const cells = (recipe, columns, selected) =>
  html("div", { class: "cells" }, columns.map((column) => cell(recipe, column, selected)));

function columnsUpTo(last) {
  const first = Math.max(last - COLUMNS + 1, 0);
  return Array.from({ length: last - first + 1 }, (_, index) => first + index);
}

function nightLabels(columns) {
  const [every, last] = [columns.length > 10 ? 5 : 1, columns.at(-1)];
  const label = (column) => html("span", {}, (last - column) % every ? "" : shortDay(OVERVIEW.columns[column][0]));
  return html("div", { class: "cells nights" }, columns.map(label));
}

function withArrowKeys(grid, columns) {
  grid.classList.toggle("few", columns.length <= 10);
  const rows = () => [...grid.querySelectorAll(".cells:has(a)")];
  const stop = grid.querySelector("[aria-current]") ?? [...(rows()[0]?.querySelectorAll("a") ?? [])].at(-1);
  stop?.setAttribute("tabindex", 0);
  grid.addEventListener("keydown", (event) => {
    const from = event.target;
    if (!from.matches("a.cell") || event.altKey) return;
    const links = [...from.parentElement.querySelectorAll("a")];
    const distance = (other) => Math.abs(other.dataset.column - from.dataset.column);
    const nearestIn = (offset) => {
      const row = rows()[rows().indexOf(from.parentElement) + offset];
      return row && [...row.querySelectorAll("a")].sort((a, b) => distance(a) - distance(b))[0];
    };
    const move = {
      ArrowLeft: () => links[links.indexOf(from) - 1],
      ArrowRight: () => links[links.indexOf(from) + 1],
      ArrowUp: () => nearestIn(-1),
      ArrowDown: () => nearestIn(1),
      Home: () => links[0],
      End: () => links.at(-1),
    }[event.key];
    if (!move) return;
    event.preventDefault();
    const to = move() ?? from;
    [from.tabIndex, to.tabIndex] = [-1, 0];
    to.focus();
  });
  return grid;
}

// Where the nights do not fit, the newest or the chosen one is brought into sight.
function showNewest() {
  for (const frame of document.querySelectorAll(":is(.scroll, .strip):has(.nights)")) {
    const target = frame.querySelector("[aria-current]") ?? frame.querySelector(".nights");
    frame.scrollLeft += target.getBoundingClientRect().right - frame.getBoundingClientRect().right + 16;
  }
}

const legend = () =>
  html("p", { class: "legend" },
    Object.entries(STATES).map(([state, { mark, label }]) =>
      html("span", {}, html("span", { class: `cell ${state}`, "aria-hidden": true }, mark), label)),
    html("span", {}, html("span", { class: "cell passed reconfigured" }), "New config"),
    html("span", {}, html("span", { class: "cell passed older" }), "An older commit"));
