// The view of one run of one recipe.

const unpacked = new Map();
let packed; // the newest data from --watch, in place of the file's
const wholeFile = new Promise((done) => addEventListener("DOMContentLoaded", done));

async function recipeData(index) {
  await wholeFile;
  if (!unpacked.has(index)) {
    const text = atob(packed?.[index] ?? document.querySelectorAll(".recipe-data")[index].value);
    const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
    unpacked.set(index, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json());
  }
  return unpacked.get(index);
}

const facts = (run) => definitions([
  ["Commit", run.commit && commitOf(run)],
  ["Started", new Date(run.started).toLocaleString("en-GB") + (run.suite ? `, in the suite ${run.suite}` : "")],
  ["Config", run.config_hash && html("code", {}, run.config_hash)],
  ["GPU-hours", run.gpu_hours > 0 && number(run.gpu_hours)],
  ["Logs", run.log_dir && html("code", {}, run.log_dir)],
]);

function verdict(name, { runs, regressions }, selected) {
  const run = runs[selected];
  const within = regressions.filter(({ bad }) => bad.includes(selected));
  const checks = run.checks.map((check) => [
    check.passed ? badge("passed", "Pass") : badge("failed", "Fail"),
    html("code", {}, check.expression),
    checkValue(check),
  ]);
  const findings = [
    run.error && html("pre", { class: "error" }, run.error),
    run.worse.length > 0 && html("ul", { class: "reasons" }, run.worse.map((signal) => html("li", {}, levelAgainstBand(run, signal)))),
    checks.length > 0 && table(["", "Check", "Value"], checks, { class: "checks" }),
    run.changes && table(["Changed config", "Before", "Now"], run.changes.map((row) => row.map((text) => html("code", {}, text))), { id: "changes" }),
  ].filter(Boolean);
  return html("section", { class: `card news ${run.state}`, id: "verdict" },
    findings.length > 0 && html("div", {}, findings),
    html("div", {}, facts(run), within.map(({ bad: [first], last_good: good, changes, faults }) => [
      commitRange(name, runs[first], runs[good], changes, faults),
      good !== null && html("p", {}, html("a", { href: regressionLink(name, runs[first], runs[good]) }, "Compare first bad with last good")),
    ])));
}

// A run may be free of a fault, or silent about it, while the recipe still has it.
function openElsewhere(name, { runs, regressions }, selected) {
  return regressions.filter(({ ending, bad }) => ending === "open" && !bad.includes(selected)).map(({ faults, bad: [first] }) =>
    html("p", { class: "notice open" }, "Still open from ", runLink(name, runs[first]), ": ", faultNames(faults)));
}

function regressionList(name, { runs, regressions }) {
  const rows = regressions.toReversed().map(({ bad, bad: [first], last_good: good, faults, ending }) => [
    html("a", { href: regressionLink(name, runs[first], runs[good]) }, nightOf(runs[first].key)),
    commitOf(runs[first]),
    faultNames(faults),
    `${count(bad.length, "run")}; ${ENDINGS[ending]}`,
  ]);
  return rows.length > 0 && html("section", { id: "regressions" }, html("h2", {}, "Regressions of this recipe"),
    html("div", { class: "card scroll" }, table(["Night", "First bad commit", "What", "Lasted"], rows)));
}

async function recipePage(view) {
  const back = html("a", { href: overviewAddress, class: "eyebrow" }, "← All recipes");
  const index = OVERVIEW.recipes.findIndex((recipe) => recipe.name === view.recipe);
  if (index < 0) return [back, html("h1", {}, "This page has no recipe ", view.recipe)];
  const recipe = OVERVIEW.recipes[index];
  const name = recipe.name;
  const data = await recipeData(index);
  const selected = data.runs.findIndex((run) => run.key === (view.run ?? recipe.key));
  if (selected < 0) return [back, html("h1", {}, html("a", { href: link({ recipe: name }) }, name), " has no run on ", view.run)];
  const run = data.runs[selected];
  const column = OVERVIEW.columns.findIndex(([key]) => key === run.key);
  const columns = columnsUpTo(Math.min(Math.max(column + 7, COLUMNS - 1), OVERVIEW.columns.length - 1));
  const neighbour = (id, text, other) => html("button", {
    id, disabled: !other && "", onclick: () => (location.hash = link({ ...view, run: other.key })),
  }, text);
  const withEarlier = [data.runs[selected - 1], run].filter(Boolean).map(({ key }) => runName(name, key));
  document.title = `${name} · ${nightOf(run.key)}`;
  return [
    html("header", {}, back,
      html("h1", {}, name),
      html("div", { class: "bar" },
        html("p", { class: "night" }, nightOf(run.key), " ", runBadge(run)),
        withArrowKeys(html("div", { class: "strip" }, nightLabels(columns), cells(recipe, columns, run.key)), columns),
        html("a", { id: "compare", class: "button", href: link({ compare: withEarlier }) }, "Compare"),
        neighbour("earlier", "← Earlier", data.runs[selected - 1]),
        neighbour("later", "Later →", data.runs[selected + 1]))),
    openElsewhere(name, data, selected),
    verdict(name, data, selected),
    signalsSection(name, data.runs, selected),
    !trainsOffline(data) && samplesSection(name, run, view.step),
    regressionList(name, data),
  ];
}
