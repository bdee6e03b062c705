// The view of several runs: who they are, how their configs differ, their charts and their responses.

const BRANCHED_FROM = "checkpointing.branched_from.";
const MAX_DIFFERENCES = 8; // rows before the rest is folded away

const stepsOf = (run) => Object.values(run.metrics).flatMap(({ steps }) => [steps[0], steps.at(-1)]);

// Where a branch left which of the runs. The parent is the run that saves to that checkpoint's folder.
function branchOf(run, runs) {
  const sourceOf = ({ settings }) => settings[`${BRANCHED_FROM}checkpoint`];
  const folderOf = (checkpoint) => checkpoint?.replace(/\/[^/]*$/, "");
  const source = sourceOf(run);
  const isParent = (other) => folderOf(other.checkpoint) === folderOf(source) && other.checkpoint !== sourceOf(other);
  return source && { source, parent: runs.find(isParent), step: Number(run.settings[`${BRANCHED_FROM}step`]) };
}

// The regression whose first bad and last good run are the two that are chosen.
function regressionOf(runs) {
  if (runs.length !== 2 || runs[0].data !== runs[1].data) return undefined;
  const at = (index) => runs.find(({ key }) => key === runs[0].data.runs[index]?.key);
  const found = runs[0].data.regressions.filter(({ bad, last_good: good }) => at(bad[0]) && at(good));
  return found.length ? { faults: found.flatMap(({ faults }) => faults), bad: at(found[0].bad[0]), good: at(found[0].last_good) } : undefined;
}

function regressionCard({ faults, bad, good }) {
  const { state, label } = mainFault(faults);
  return html("section", { class: `card news ${state}`, id: "regression" },
    html("div", {}, html("h3", {}, bad.recipe, " ", badge(state, label)), reasons(faults, bad, bad)),
    commitRange(bad.recipe, bad, good, []));
}

// Nights of one recipe need not repeat its name.
function labelOf(run, runs, regression) {
  const isNight = run.name === `${run.recipe}@${run.key}`;
  const label = !isNight ? run.name : runs.every(({ recipe }) => recipe === run.recipe) ? nightOf(run.key) : `${run.recipe}, ${nightOf(run.key)}`;
  return regression ? `${run === regression.bad ? "First bad" : "Last good"}: ${label}` : label;
}

function runsTable(runs) {
  const isLogged = (metric) => runs.some(({ metrics }) => metrics[metric] && (metric !== "train/loss" || !metrics["train/reward"]));
  const metrics = FIRST_METRICS.filter(isLogged);
  const last = (run, metric) => run.metrics[metric]?.values.at(-1);
  const figure = (run, metric) => {
    const all = runs.map((other) => last(other, metric)).filter(isKnown);
    const best = metric.endsWith("loss") ? Math.min(...all) : Math.max(...all);
    return html(last(run, metric) === best && new Set(all).size > 1 ? "strong" : "span", {}, number(last(run, metric)));
  };
  const origin = ({ parent, source, step }) =>
    ["↳ Branch of ", parent ? parent.label : html("code", {}, source), ` at step ${step}`];
  const progress = (run) => {
    const step = Math.max(...stepsOf(run), 0);
    return run.curves ? String(step) + (run.last_step > step ? ` of ${run.last_step}` : "") : "–";
  };
  const rows = runs.map((run) => [
    [html("a", { href: link({ recipe: run.recipe, run: run.key }), id: `run-${run.name}`, title: run.log_dir }, named(run)),
      run.branch && html("p", { class: "quiet branch" }, origin(run.branch)),
      run.commit && html("p", { class: "quiet" }, commitOf(run)),
      run.error && html("p", { class: "quiet cause" }, run.first_nan ?? run.error.split("\n").slice(0, 2).join(" "))],
    run.state === "unchecked" ? plainBadge(run.state) : runBadge(run),
    progress(run),
    ...metrics.map((metric) => figure(run, metric)),
    html("button", { class: "remove", "aria-label": `Remove ${run.label}`, onclick: () => toggle(run.name) }, "×"),
  ]);
  const heads = ["Run", "State", "Step", ...metrics, ""];
  const made = table(heads, rows, { id: "runs" });
  for (const cell of made.querySelectorAll("td")) cell.dataset.head = heads[cell.cellIndex]; // a narrow window has no head row
  return made;
}

function differencesSection(runs) {
  const known = runs.filter(({ settings }) => Object.keys(settings).length);
  if (known.length < 2) return undefined;
  const value = (run, key) => (Object.hasOwn(run.settings, key) ? run.settings[key] : undefined);
  const keys = [...new Set(known.flatMap(({ settings }) => Object.keys(settings)))]
    .filter((key) => !key.startsWith(BRANCHED_FROM) && new Set(known.map((run) => value(run, key))).size > 1).sort();
  const cell = (run, key) => [symbol(run),
    html("span", { class: value(run, key) === value(known[0], key) ? "value" : "value differs", title: run.label },
      value(run, key) === undefined ? html("em", { class: "quiet" }, "not set") : html("code", {}, value(run, key)))];
  const rows = (own) => html("div", { class: "scroll" },
    table(["Key", ...known.map(named)], own.map((key) => [html("code", {}, breakable(key, /(?<=\.)/)), ...known.map((run) => cell(run, key))]), { class: "differences" }));
  const rest = keys.slice(MAX_DIFFERENCES);
  return html("section", { id: "differences" }, html("h2", {}, "Config keys that differ"),
    html("div", { class: "card" },
      keys.length ? rows(keys.slice(0, MAX_DIFFERENCES)) : html("p", { class: "quiet" }, "None, apart from the logger's keys and the checkpoints' folder."),
      rest.length > 0 && html("details", {}, html("summary", {}, count(rest.length, "more key")), rows(rest))));
}

async function comparePage(view) {
  lastComparison = link(view);
  const names = chosenNames(view);
  const found = await Promise.all(names.slice(0, MAX_CHOSEN).map(findRun));
  const runs = found.filter(Boolean);
  const regression = regressionOf(runs);
  runs.forEach((run, look) => Object.assign(run, { look, label: labelOf(run, runs, regression), branch: branchOf(run, runs) }));
  const title = regression ? "First bad against last good"
    : runs.length === 1 ? runs[0].name : runs.length ? `Comparing ${runs.length} runs` : "Choose runs to compare";
  const unshown = names.filter((_, index) => !found[index]).map((name) => html("p", { class: "notice" },
    names.indexOf(name) < MAX_CHOSEN ? "This page has no run " : `${MAX_CHOSEN} runs fit on a chart, which leaves out `, html("code", {}, name), ". ",
    html("button", { onclick: () => toggle(name) }, "Remove it")));
  const older = view.compare ? 0 : OVERVIEW.folders.length - names.length;
  const old = runs.find((run) => !run.curves);
  const jump = (id, text) => html("button", { onclick: () => {
    const target = document.getElementById(id);
    target.tabIndex = -1;
    target.focus({ preventScroll: true });
    target.scrollIntoView();
  } }, text);
  const answers = answersSection(runs, view);
  document.title = title;
  return [
    html("header", {}, html("a", { href: overviewAddress, class: "eyebrow" }, "← All recipes"),
      html("div", { class: "bar" }, html("h1", {}, title), answers && jump("samples", "Responses ↓"))),
    html("div", { id: "notices" }, unshown, old && leftOut("curves and config", old),
      older > 0 && html("p", { class: "notice" }, `These are the newest. The page has ${count(older, "more run")} to choose.`)),
    regression && regressionCard(regression),
    html("section", { class: "card", id: "chosen" }, runs.length > 0 && runsTable(runs), chooser(view, names)),
    differencesSection(runs),
    runs.length > 0 && overlaysSection(runs, view, (regression?.faults ?? []).filter(({ kind }) => kind === "signal").map(({ name }) => name)),
    answers,
  ];
}
