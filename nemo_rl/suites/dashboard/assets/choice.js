// Naming and choosing runs. A log folder goes by the end of its path, and a run of a history by RECIPE@NIGHT.

const MAX_CHOSEN = 12, MAX_OPTIONS = 60;
const SHAPES = [
  "M-4,0a4,4 0 1 0 8,0a4,4 0 1 0 -8,0", "M-3.6,-3.6h7.2v7.2h-7.2Z", "M0,-5L4.8,3.6h-9.6Z",
  "M0,-5L5,0L0,5L-5,0Z", "M0,5L4.8,-3.6h-9.6Z", "M-1.6,-5h3.2v3.4h3.4v3.2h-3.4v3.4h-3.2v-3.4h-3.4v-3.2h3.4Z",
];

let lastComparison;
const compareAddress = () => lastComparison ?? link({ compare: OVERVIEW.has_history ? [] : undefined });

// Nobody expects checks of a run of their own.
const plainBadge = (state) => (state === "unchecked" ? badge(state, "Finished") : badge(state));

const runName = (recipe, key) =>
  OVERVIEW.folders.find((folder) => folder.recipe === recipe && folder.key === key)?.name ?? `${recipe}@${key}`;

// A link outlasts a later folder of the same name, which makes both names longer: it goes on meaning the older one.
function locate(name) {
  const endsSo = ({ path }) => path.endsWith(`/${name}`) || path.endsWith(`/${name}/logs`);
  const at = name.lastIndexOf("@");
  return OVERVIEW.folders.find((folder) => folder.name === name) ?? OVERVIEW.folders.find(endsSo)
    ?? { name, recipe: name.slice(0, Math.max(at, 0)), key: name.slice(at + 1) };
}

const chosenNames = (view) =>
  [...new Set((view.compare ?? OVERVIEW.folders.slice(-MAX_CHOSEN).map(({ name }) => name)).map((name) => locate(name).name))];

// The run's facts with its name, settings and recipe's data; or undefined if the page has no such run.
async function findRun(name) {
  const { recipe, key } = locate(name);
  const index = OVERVIEW.recipes.findIndex((own) => own.name === recipe);
  const data = index < 0 ? undefined : await recipeData(index);
  const run = data?.runs.find((own) => own.key === key);
  return run && { ...run, name, recipe, data, metrics: run.metrics ?? {}, settings: data.configs[run.config] ?? {} };
}

// Each run has its own shape, solid or hollow, so that colour is never needed.
const marker = (look, [x, y]) =>
  svg("path", { class: `marker${look >= SHAPES.length ? " hollow" : ""}`, d: SHAPES[look % SHAPES.length], transform: `translate(${x},${y})` });

const symbol = ({ look }) =>
  svg("svg", { class: `symbol look-${look}`, width: 24, height: 12, "aria-hidden": true },
    svg("path", { class: "trace", d: "M1,6H23" }), marker(look, [12, 6]));

const breakable = (text, after = /(?<=[,/])/) => text.split(after).map((part) => [part, html("wbr")]);

const named = (run) => html("span", { class: "named" }, symbol(run), html("span", {}, breakable(run.label)));

function* everyRun() {
  for (const { name, recipe, key } of OVERVIEW.folders.toReversed()) {
    const column = OVERVIEW.columns.findIndex(([own]) => own === key);
    yield { name, note: key.slice(0, 10), letter: OVERVIEW.recipes.find((own) => own.name === recipe).cells[column] };
  }
  const folders = new Set(OVERVIEW.folders.map(({ recipe, key }) => `${recipe}@${key}`));
  for (const [column, [key, usual]] of [...OVERVIEW.columns.entries()].reverse()) {
    for (const recipe of OVERVIEW.recipes) {
      const [name, letter] = [`${recipe.name}@${key}`, recipe.cells[column]];
      if (letter !== "." && !folders.has(name)) yield { name, letter, note: shortCommit(recipe.commits[key] ?? usual) };
    }
  }
}

function searchBox(id, label, value, oninput) {
  const onkeydown = (event) => {
    if (event.key !== "Escape") return;
    event.preventDefault(); // which would empty it
    main.focus({ preventScroll: true });
  };
  return html("input", { id, type: "search", placeholder: label, "aria-label": label, value, onkeydown,
    oninput: (event) => event.isComposing || oninput(event.target.value), oncompositionend: (event) => oninput(event.target.value) });
}

function toggle(name) {
  const names = chosenNames(currentView());
  go({ compare: names.includes(name) ? names.filter((other) => other !== name) : [...names, name] });
}

function chooser(view, names) {
  const words = (view.find ?? "").toLowerCase().split(/\s+/);
  const found = [];
  for (const option of everyRun()) {
    if (words.every((word) => `${option.name} ${option.note}`.toLowerCase().includes(word))) found.push(option);
    if (found.length > MAX_OPTIONS) break;
  }
  const option = ({ name, note, letter }) => html("label", {},
    html("input", { type: "checkbox", id: `choose-${name}`, checked: names.includes(name) && "", onchange: () => toggle(name),
      disabled: names.length >= MAX_CHOSEN && !names.includes(name) && "" }),
    html("span", {}, breakable(name)), html("span", { class: "quiet" }, note), plainBadge(STATE_OF_LETTER[letter.toLowerCase()]));
  const open = (event) => {
    if (event.isTrusted && details.open) return; // it closes; the key `c` only ever opens it
    event.preventDefault();
    details.open = true;
    details.querySelector("input").focus();
  };
  const onkeydown = (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    details.open = false;
    details.querySelector("summary").focus();
  };
  const details = html("details", { id: "chooser", onkeydown, open: !names.length && "" },
    html("summary", { id: "compare", onclick: open }, "Choose runs"),
    searchBox("find", "Find by name, night or commit", view.find, (find) => adjust({ find })),
    names.length >= MAX_CHOSEN && html("p", { class: "quiet note" }, `${MAX_CHOSEN} runs fit on a chart. Remove one to add another.`),
    html("div", { class: "options", role: "group", "aria-label": "Runs" }, found.slice(0, MAX_OPTIONS).map(option),
      !found.length && html("p", { class: "empty" }, "No run matches."),
      found.length > MAX_OPTIONS && html("p", { class: "quiet note" }, "There are more: type a part of the name.")));
  return details;
}
