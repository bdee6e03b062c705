// The first view: what broke, then every recipe by night.

let OVERVIEW = JSON.parse(document.getElementById("overview").textContent);
const MAX_CARDS = 6, MAX_COMMITS = 3;

// Two of the bad run's curves, those of its bad signals first. They are unpacked once the card comes into sight.
function preview(name, key, faults) {
  const holder = html("div", { class: "preview" });
  const watcher = new IntersectionObserver(async (entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    watcher.disconnect();
    const { runs } = await recipeData(OVERVIEW.recipes.findIndex((recipe) => recipe.name === name));
    const run = runs.find((other) => other.key === key);
    const worse = faults.filter(({ kind }) => kind === "signal").map((fault) => fault.name);
    const signals = [...new Set([...worse, "reward", "accuracy", "val_loss", "error", "loss"])].filter((signal) => run.curves?.[signal]);
    holder.hidden = !signals.length;
    holder.append(...signals.slice(0, 2).map((signal) => html("div", {},
      html("p", { class: "quiet" }, `${SIGNALS[signal].label} by step`),
      stepChart(signal, run, run.reference.map((index) => runs[index]), 140))));
  });
  watcher.observe(holder);
  return holder;
}

function newsCard({ recipe, kind, ending, faults, changes, bad, runs_since: since, first_bad: first, last_bad: last, last_good: good }) {
  const { state, label } = mainFault(faults);
  const lasted = `in ${count(bad.length, "run")}`;
  const age = { new: bad.length > 1 && lasted, still: lasted, ended: `${lasted}; ${ENDINGS[ending]}` };
  return html("article", { class: `card news ${kind} ${state}` },
    html("div", {},
      html("h3", {}, html("a", { href: regressionLink(recipe, first, good) }, recipe), " ", badge(state, label), " ",
        html("span", { class: "quiet" }, age[kind])),
      reasons(faults, first, last),
      commitRange(recipe, first, good, changes),
      kind !== "ended" && since > 0 && html("p", { class: "quiet note" },
        `The ${since > 1 ? `${since} runs` : "run"} since then did not clear it. That takes a whole run of this commit or a later one.`),
      kind !== "ended" && state === "outside" && first.suite && html("p", { class: "quiet note" },
        "If this was meant: ", html("code", {}, `nemo-rl suite accept ${shellWord(recipe)}`))),
    preview(recipe, first.key, faults));
}

function newsSection(kind, title) {
  const rank = (item) => BAD_STATES.indexOf(mainFault(item.faults).state);
  const items = OVERVIEW.news.filter((item) => item.kind === kind);
  items.sort((a, b) => b.first_bad.key.localeCompare(a.first_bad.key) || rank(a) - rank(b));
  const shown = kind === "ended" ? MAX_CARDS / 2 : MAX_CARDS;
  const rest = items.slice(shown);
  return items.length > 0 && html("section", { id: kind }, html("h2", {}, title), items.slice(0, shown).map(newsCard),
    rest.length > 0 && html("details", {}, html("summary", {}, `${rest.length} more`), rest.map(newsCard)));
}

function absentSection() {
  const rows = Object.entries(OVERVIEW.absent).map(([recipe, night]) =>
    html("li", {}, html("a", { href: link({ recipe }) }, recipe), html("span", { class: "quiet" }, ` last ran on ${night}`)));
  return rows.length > 0 && html("section", { id: "absent" }, html("h2", {}, "Did not run"), html("ul", { class: "card" }, rows));
}

function pageHeader() {
  const { headline, commits, tally } = OVERVIEW;
  const lines = commits.slice(0, MAX_COMMITS).map(([[commit, subject], runs]) =>
    [commitOf({ commit, subject }), commits.length > 1 && ` · ${count(runs, "run")}`]);
  if (commits.length > MAX_COMMITS) lines.push(`and ${count(commits.length - MAX_COMMITS, "more commit")}`);
  const days = Math.floor((Date.now() - dateOf(OVERVIEW.night)) / 864e5);
  return html("header", { class: "page-header" },
    html("div", {},
      html("p", { class: "eyebrow" }, "Convergence · night of ", dateOf(OVERVIEW.night).toLocaleDateString("en-GB", { dateStyle: "full" }),
        OVERVIEW.gpu_hours > 0 && ` · ${number(OVERVIEW.gpu_hours)} GPU-hours`),
      html("h1", { class: headline.mood }, headline.text),
      lines.map((line) => html("p", { class: "quiet ran" }, line)),
      html("p", { class: "note" }, html("a", { id: "compare", href: compareAddress() }, "Compare runs")),
      days >= 2 && commits.length > 0 && html("p", { class: "notice", id: "stale" }, `The newest run on this page is ${days} days old.`)),
    html("div", { class: "tally", role: "group", "aria-label": "That night's runs" },
      Object.keys(STATES).filter((state) => tally[state]).map((state) =>
        html("div", { class: state }, html("strong", {}, count(tally[state], "run")), STATES[state].label))));
}

function recipeTable(filter, columns) {
  const broken = new Set(OVERVIEW.news.filter((item) => item.kind !== "ended").map((item) => item.recipe));
  // Recipes with an open fault come first, in the order of BAD_STATES and then any other state.
  const rank = ({ name, state }) => (broken.has(name) ? (BAD_STATES.indexOf(state) + 4) % 4 : 4);
  const matching = OVERVIEW.recipes.filter((recipe) => recipe.name.toLowerCase().includes(filter.toLowerCase()));
  const titles = { reward: "Reward", accuracy: "Accuracy", val_loss: "Val. loss", error: "Error", time: "Step", memory: "Memory" };
  const signals = Object.keys(titles).filter((signal) => OVERVIEW.recipes.some(({ levels }) => signal in levels));
  const rows = matching.sort((a, b) => rank(a) - rank(b)).map((recipe) => [
    html("a", { href: link({ recipe: recipe.name }), tabindex: recipe.cells.slice(columns[0], columns.at(-1) + 1).match(/\w/) && -1 }, recipe.name),
    cells(recipe, columns),
    sparkline(recipe.trend),
    ...signals.map((signal) =>
      html("span", { class: recipe.worse.includes(signal) && "worse" }, measure(signal, recipe.levels[signal]))),
  ]);
  if (!rows.length) return html("p", { class: "empty" }, "No recipe has that in its name.");
  const trend = !signals.includes("val_loss") ? "Reward" : signals.includes("reward") ? "Reward or loss" : "Loss";
  const heads = ["Recipe", nightLabels(columns), `${trend} by run`, ...signals.map((signal) => titles[signal])];
  return withArrowKeys(table(heads, rows, { class: "grid" }), columns);
}

let overviewAddress = "#view=nights"; // as it was left, with its filter

const showGrid = () => document.getElementById("nights").scrollIntoView();

function overviewPage(view) {
  overviewAddress = link(view);
  const newest = OVERVIEW.columns.length - 1;
  const asked = OVERVIEW.columns.findIndex(([key]) => key === view.upto);
  const columns = columnsUpTo(asked < 0 ? newest : asked);
  const holder = html("div", { class: "card scroll" }, recipeTable(view.filter ?? "", columns));
  const filter = html("input", {
    id: "filter", type: "search", placeholder: "Filter recipes  /", "aria-label": "Filter recipes", value: view.filter,
    onkeydown: (event) => {
      if (event.key !== "Escape") return;
      event.preventDefault(); // which would empty it
      main.focus({ preventScroll: true });
    },
    oninput: () => {
      overviewAddress = link({ ...view, filter: filter.value });
      history.replaceState(null, "", overviewAddress);
      holder.replaceChildren(recipeTable(filter.value, columns));
      showGrid();
      showNewest();
    },
  });
  const pager = (id, text, last) => newest >= COLUMNS && html("button", {
    id, disabled: last === columns.at(-1) && "",
    onclick: () => (location.hash = link({ ...view, filter: filter.value, upto: last < newest && OVERVIEW.columns[last][0] })),
  }, text);
  document.title = `${OVERVIEW.headline.text} · ${OVERVIEW.night}`;
  return [
    pageHeader(),
    newsSection("new", "Broke that night"),
    newsSection("still", "Still broken"),
    absentSection(),
    newsSection("ended", "Ended in the last week"),
    html("section", { id: "nights" },
      html("div", { class: "bar" }, html("h2", {}, "Recipes by night"), filter,
        pager("earlier", "← Earlier", Math.max(columns[0] - 1, COLUMNS - 1)),
        pager("later", "Later →", Math.min(columns.at(-1) + COLUMNS, newest))),
      holder, legend()),
  ];
}
