// The text of a regression: its faults, and the commits between which they came in.

const FAULTS = {
  unstarted: { state: "unfinished", label: "Never started" },
  unfinished: { state: "unfinished", label: "Did not finish" },
  check: { state: "failed", label: "Failed a check" },
  nan: { state: "failed", label: "NaN or infinite" },
  script: { state: "failed", label: "Its script failed" },
  signal: { state: "outside", label: "Left its band" },
};
const BAD_STATES = ["failed", "unfinished", "outside"];
const MAX_CHECKS = 3, MAX_KEYS = 4, ERROR_LINES = 5;

const mainFault = (faults) => FAULTS[(faults.find(({ kind }) => kind !== "signal") ?? faults[0]).kind];

function faultName({ kind, name, times }) {
  if (kind === "signal") return SIGNALS[name].label + (times > 1 ? ", worse again" : "");
  return kind === "check" ? html("code", {}, name) : FAULTS[kind].label;
}

const faultNames = (faults) => faults.map((fault, index) => [index > 0 && "; ", faultName(fault)]);

// The verdict, and the end of the log, where the last line without an indent is the cause.
function errorOf(run) {
  const [verdict, ...log] = run.error.split("\n").filter((line) => line.trim());
  const cause = Math.max(log.findLastIndex((line) => /^\S/.test(line)), 0);
  const shown = log.slice(Math.min(cause, Math.max(log.length - ERROR_LINES, 0)));
  return [verdict, shown.length > 0 && html("pre", { class: "error" }, shown.join("\n"))];
}

function reason({ kind, name, times }, first, last) {
  const now = (read) => read(last) !== read(first) && html("span", { class: "quiet" }, ` (last seen: ${read(last)})`);
  if (kind === "signal") return [levelAgainstBand(first, name, times), now((run) => measure(name, run.levels[name]))];
  if (kind === "nan") return first.first_nan;
  if (kind !== "check") return errorOf(first);
  const value = (run) => checkValue(run.checks.find((check) => check.expression === name && !check.passed));
  return [html("code", {}, name), " ", value(first) && html("span", { class: "worse" }, `→\u00a0${value(first)}`), now(value)];
}

function reasons(faults, first, last) {
  const hidden = faults.filter(({ kind }) => kind === "check").slice(MAX_CHECKS);
  const lines = faults.filter((fault) => !hidden.includes(fault)).map((fault) => reason(fault, first, last));
  if (hidden.length) lines.splice(MAX_CHECKS, 0, `and ${count(hidden.length, "more check")}`);
  return html("ul", { class: "reasons" }, lines.map((line) => html("li", {}, line)));
}

function changedKeys(changes) {
  const line = ([key, before, after]) => html("div", {}, html("code", {}, key), (before || after) && ` ${before} → ${after}`);
  const rest = changes.slice(MAX_KEYS);
  return [changes.slice(0, MAX_KEYS).map(line),
    rest.length > 0 && html("details", {}, html("summary", {}, "More keys"), rest.map(line))];
}

function whereToLook(bad, good, changes) {
  if (!good) return "No earlier run is known to have been free of it.";
  if (!good.commit || !bad.commit) return "";
  if (good.commit !== bad.commit) return html("code", {}, `git log ${shortCommit(good.commit)}..${shortCommit(bad.commit)}`);
  if (good.subject !== bad.subject) return "Both ran the same commit, one of them with uncommitted changes.";
  return changes.length ? "Both ran the same commit." : "Both ran the same commit: suspect the machines, the data or chance.";
}

// A regression opens as first bad against last good, if there was one. The baseline comes first.
const regressionLink = (recipe, bad, good) =>
  link(good ? { compare: [good, bad].map((run) => runName(recipe, run.key)) } : { recipe, run: bad.key });

function commitRange(recipe, bad, good, changes, faults) {
  const visit = (run) => [runLink(recipe, run), " ", commitOf(run)];
  const hint = whereToLook(bad, good, changes);
  return definitions([
    ["Fault", faults && faultNames(faults)],
    ["First bad", visit(bad)],
    ["Last good", good && [visit(good), BAD_STATES.includes(good.state) && html("span", { class: "quiet" }, " (it had another fault)")]],
    ["", hint && html("span", { class: "quiet" }, hint)],
    ["Changed", changes.length > 0 && changedKeys(changes)],
  ], { class: "commit-range" });
}
