// The first view: what broke, then every recipe by night.

const OVERVIEW = JSON.parse(document.getElementById("overview").textContent);
const TROUBLE = ["failed", "unfinished", "outside"];
const MOST_CARDS = 6;

function reasons(run) {
  const failed = run.checks.filter((check) => !check.passed);
  const lines = failed.slice(0, 3).map((check) =>
    [html("code", {}, check.expression), " ", checkValue(check) && html("span", { class: "worse" }, `→\u00a0${checkValue(check)}`)]);
  if (failed.length > 3) lines.push(`and ${count(failed.length - 3, "more check")}`);
  if (run.error && (run.state === "unfinished" || !failed.length)) lines.unshift(run.error.split("\n")[0]);
  lines.push(...run.worse.map((signal) => departure(run, signal)));
  return html("ul", { class: "reasons" }, lines.map((line) => html("li", {}, line)));
}

function blame(recipe, bad, good) {
  const row = (name, run) => [
    html("dt", {}, name),
    html("dd", {}, html("a", { href: link({ recipe, run: run.key }) }, nightOf(run.key)), " ", commitOf(run)),
  ];
  let hint = "No earlier run was good.";
  if (good && bad.config_hash && good.config_hash && bad.config_hash !== good.config_hash) {
    hint = "The config changed between the two.";
  } else if (good?.commit && bad.commit) {
    hint = good.commit === bad.commit
      ? "Both ran the same commit: suspect the machines, the data or chance."
      : html("code", {}, `git log ${shortCommit(good.commit)}..${shortCommit(bad.commit)}`);
  } else if (good) hint = "";
  return html("dl", { class: "blame" },
    row("First bad", bad), good && row("Last good", good), hint && [html("dt"), html("dd", { class: "quiet" }, hint)]);
}

// The bad run's two most telling curves. They are unpacked once the card comes into sight.
function glance(name, key) {
  const holder = html("div", { class: "glance" });
  const watcher = new IntersectionObserver(async (entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    watcher.disconnect();
    const { runs } = await recipeData(OVERVIEW.recipes.findIndex((recipe) => recipe.name === name));
    const run = runs.find((own) => own.key === key);
    const signals = [...new Set([...run.worse, "reward", "accuracy", "error"])].filter((signal) => run.curves?.[signal]);
    holder.append(...signals.slice(0, 2).map((signal) => html("div", {},
      html("p", { class: "quiet" }, `${SIGNALS[signal].label} by step`),
      stepChart(signal, run, run.reference.map((index) => runs[index]), 140))));
  });
  watcher.observe(holder);
  return holder;
}

function newsCard({ recipe, kind, ending, runs, first_bad: bad, last_good: good }) {
  const age = { new: "", still: `for ${count(runs, "run")}`, ended: `for ${count(runs, "run")}, then ${ENDINGS[ending]}` };
  return html("article", { class: `card news ${kind} ${bad.state}` },
    html("div", {},
      html("h3", {}, html("a", { href: link({ recipe, run: bad.key }) }, recipe), " ", badge(bad.state), " ",
        html("span", { class: "quiet" }, age[kind])),
      reasons(bad),
      blame(recipe, bad, good)),
    glance(recipe, bad.key));
}

function newsSection(kind, title) {
  const rank = (item) => TROUBLE.indexOf(item.first_bad.state);
  const items = OVERVIEW.news.filter((item) => item.kind === kind);
  items.sort((a, b) => b.first_bad.key.localeCompare(a.first_bad.key) || rank(a) - rank(b));
  const shown = kind === "ended" ? MOST_CARDS / 2 : MOST_CARDS;
  const rest = items.slice(shown);
  return items.length > 0 && html("section", { id: kind }, html("h2", {}, title), items.slice(0, shown).map(newsCard),
    rest.length > 0 && html("details", {}, html("summary", {}, `${rest.length} more`), rest.map(newsCard)));
}

function headline() {
  const recipes = (kind) => new Set(OVERVIEW.news.filter((item) => item.kind === kind).map((item) => item.recipe)).size;
  const parts = [
    recipes("new") && `${count(recipes("new"), "recipe")} broke`,
    recipes("still") && `${count(recipes("still"), "recipe")} still broken`,
    OVERVIEW.absent.length && `${count(OVERVIEW.absent.length, "recipe")} did not run`,
  ].filter(Boolean);
  const isUnchecked = OVERVIEW.recipes.every((recipe) => recipe.state === "unchecked");
  const calm = isUnchecked ? `${count(OVERVIEW.recipes.length, "recipe")}, without checks` : "Nothing is broken";
  return { text: parts.join(", ") || calm, mood: parts.length ? "failed" : isUnchecked ? "unchecked" : "passed" };
}

function masthead() {
  const { text, mood } = headline();
  const [, commit, subject] = OVERVIEW.columns.at(-1);
  const tonight = OVERVIEW.recipes.filter((recipe) => recipe.key.startsWith(OVERVIEW.night));
  const tally = Object.keys(STATES).map((state) => [state, tonight.filter((recipe) => recipe.state === state).length]);
  const days = Math.floor((Date.now() - dateOf(OVERVIEW.night)) / 864e5);
  return html("header", { class: "masthead" },
    html("div", {},
      html("p", { class: "eyebrow" }, "Convergence · night of ", dateOf(OVERVIEW.night).toLocaleDateString("en-GB", { dateStyle: "full" })),
      html("h1", { class: mood }, text),
      html("p", { class: "quiet" }, commitOf({ commit, subject }), OVERVIEW.gpu_hours > 0 && ` · ${number(OVERVIEW.gpu_hours)} GPU-hours`),
      days >= 2 && commit && html("p", { class: "notice", id: "stale" }, `The newest run on this page is ${days} days old.`)),
    html("div", { class: "tally" }, tally.filter(([, amount]) => amount).map(([state, amount]) =>
      html("div", { class: state }, html("strong", {}, amount), STATES[state].label))));
}

function recipeTable(filter, columns) {
  const rank = (recipe) => (TROUBLE.indexOf(recipe.state) + 4) % 4;
  const matching = OVERVIEW.recipes.filter((recipe) => recipe.name.toLowerCase().includes(filter.toLowerCase()));
  const signals = ["reward", "accuracy", "error", "time", "memory"];
  const rows = matching.sort((a, b) => rank(a) - rank(b)).map((recipe) => [
    html("a", { href: link({ recipe: recipe.name }), tabindex: recipe.cells.slice(columns[0], columns.at(-1) + 1).match(/\w/) && -1 }, recipe.name),
    cells(recipe, columns),
    sparkline(recipe.trend),
    ...signals.map((signal) =>
      html("span", { class: recipe.worse.includes(signal) && "worse" }, measure(signal, recipe.levels[signal]))),
  ]);
  if (!rows.length) return html("p", { class: "empty" }, "No recipe has that in its name.");
  const heads = ["Recipe", nightLabels(columns), "Reward by run", "Reward", "Accuracy", "Error", "Step", "Memory"];
  return roving(table(heads, rows, { class: "grid" }), columns);
}

function overviewPage(view) {
  const newest = OVERVIEW.columns.length - 1;
  const asked = OVERVIEW.columns.findIndex(([key]) => key === view.upto);
  const columns = columnsUpTo(asked < 0 ? newest : asked);
  const holder = html("div", { class: "card scroll" }, recipeTable(view.filter ?? "", columns));
  const filter = html("input", {
    id: "filter", type: "search", placeholder: "Filter recipes  /", "aria-label": "Filter recipes", value: view.filter,
    oninput: () => {
      history.replaceState(null, "", link({ ...view, filter: filter.value }));
      holder.replaceChildren(recipeTable(filter.value, columns));
    },
  });
  const pager = (id, text, last) => newest >= COLUMNS && html("button", {
    id, disabled: last === columns.at(-1) && "",
    onclick: () => (location.hash = link({ filter: filter.value, upto: last < newest && OVERVIEW.columns[last][0] })),
  }, text);
  const absent = OVERVIEW.absent.map((recipe) => html("li", {}, html("a", { href: link({ recipe }) }, recipe)));
  document.title = `${headline().text} · ${OVERVIEW.night}`;
  return [
    masthead(),
    newsSection("new", "Broke that night"),
    newsSection("still", "Still broken"),
    absent.length > 0 && html("section", { id: "absent" }, html("h2", {}, "Did not run"), html("ul", { class: "card" }, absent)),
    newsSection("ended", "Ended in the last week"),
    html("section", {},
      html("div", { class: "bar" }, html("h2", {}, "Recipes by night"), filter,
        pager("earlier", "← Earlier", Math.max(columns[0] - 1, COLUMNS - 1)),
        pager("later", "Later →", Math.min(columns.at(-1) + COLUMNS, newest))),
      holder, legend()),
  ];
}
