// A chart for each metric, with a line for each of the chosen runs.

// A metric is in the first group that it matches. The last groups are closed until asked for.
const GROUPS = [
  { id: "results", title: "Results", has: /^(train\/reward|validation\/(accuracy|reward|val_loss|pass(_k|@\d+)))$/ },
  { id: "rewards", title: "By reward", has: /^(train|validation)\/reward\// },
  { id: "datasets", title: "By data set and environment", has: /^(train|validation)\/(dataset|env)\/.*\/(accuracy|reward|val_loss|pass(_k|@\d+))(\/|$)/ },
  { id: "health", title: "Training", has: /^(train\/(loss|grad_norm|lr|approx_entropy|mean_gen_tokens_per_sample|truncation_rate|token_mult_prob_error|teacher_kl|custom\/.*)|timing\/train\/total_step_time)$/ },
  { id: "validation", title: "More of validation", has: /^validation\//, closed: true },
  { id: "speed", title: "Time and hardware", has: /^(timing|performance)\//, closed: true },
  { id: "others", title: "More of training", has: /^/, closed: true },
];
const METRICS_OF_SIGNAL = {
  reward: /^train\/reward$/, accuracy: /^validation\/accuracy$/, val_loss: /^validation\/val_loss$/, error: /^train\/token_mult_prob_error$/,
  time: /^timing\/train\/(total_step_time|generation|policy_training)$/, memory: /^performance\/(gpu|host)_memory_gb$/,
};
const FIRST_METRICS = ["train/reward", "train/loss", "validation/accuracy", "validation/reward", "validation/val_loss"];
const SMOOTHINGS = [["", "Off"], ["0.6", "0.6"], ["0.9", "0.9"]];
const MARKERS = 5; // on a line that has too many points for one at each

// TensorBoard's smoothing: an exponential moving average, corrected for its start.
function smoothed(values, weight) {
  let [sum, total] = [0, 0];
  return values.map((value) => {
    if (!isKnown(value)) return value;
    [sum, total] = [sum * weight + value, total * weight + 1];
    return sum / total;
  });
}

// The 95% interval that a validation logged for a metric. Accuracy is pass@1.
function intervalOf({ metrics }, metric) {
  const [low, high] = ["low", "high"].map((side) => metrics[`${metric.replace(/\/accuracy$/, "/pass@1")}_${side}`]);
  return low && high && low.steps.length === metrics[metric].steps.length ? [low.values, high.values] : undefined;
}

function trace(pen, { run, steps, values, line, start, interval }, turn) {
  const path = (kind, own) => svg("path", { class: kind, d: stretches(steps.length, (index) => isKnown(own[index]))
    .map((part) => `M${part.map((index) => pen.at(steps[index], own[index])).join("L")}h0`).join("") });
  // The runs take turns, so that markers show even where lines lie on each other.
  const every = Math.ceil(steps.length / (steps.length > MARKERS + 2 ? MARKERS : steps.length));
  const isMarked = (index) => index === steps.length - 1 || index % every === Math.floor(turn * every);
  const edge = (side) => interval[side].map((value, index) => pen.at(steps[index], value));
  const first = line.findIndex(isKnown);
  return svg("g", { class: `series look-${run.look}`, "data-look": run.look },
    interval && steps.length > 1 && interval.flat().every(isKnown) && svg("path", { class: "interval", d: `M${[...edge(0), ...edge(1).reverse()].join("L")}Z` }),
    line !== values && path("trace raw", values),
    start && first >= 0 && svg("path", { class: "trace fork", d: `M${pen.at(...start)}L${pen.at(steps[first], line[first])}` }),
    path("trace", line),
    line.map((value, index) => {
      if (isKnown(value)) return isMarked(index) && marker(run.look, pen.at(steps[index], value));
      const [[x, top], [, bottom]] = [pen.at(steps[index], Infinity), pen.at(steps[index], -Infinity)];
      return line[index - 1] !== null && [svg("path", { class: "trace gap", d: `M${x},${top}V${bottom}` }),
        svg("text", { class: "nan", x: x - 3, y: top + 4, "text-anchor": "end" }, "NaN")];
    }));
}

function overlay(metric, runs, view, isLarge) {
  // Validations are few and far apart, and smoothing would only make them lag.
  const weight = metric.includes("validation/") ? 0 : Math.min(Math.max(Number(view.smooth) || 0, 0), 0.99);
  const lines = runs.filter((run) => run.metrics[metric]).map((run) => {
    const { steps, values } = run.metrics[metric];
    return { run, steps, values, interval: intervalOf(run, metric), line: weight ? smoothed(values, weight) : values };
  });
  for (const own of lines) { // a branch leaves its parent's line
    const parent = lines.find(({ run }) => run.name === own.run.branch?.parent?.name);
    const step = own.run.branch?.step;
    const value = parent && step < own.steps[0] && valueAt({ steps: parent.steps, values: parent.line }, step);
    if (isKnown(value)) own.start = [step, value];
  }
  const xs = [...new Set(lines.flatMap(({ steps }) => steps))].sort((a, b) => a - b);
  const values = lines.flatMap((own) => [own.values, own.interval ?? []].flat(2)).filter(isKnown);
  // Long runs are averaged over strides that differ, so each gives its first point from this step on.
  const reading = ({ steps, values: own }, step) => (step < steps[0] ? -1 : steps.findIndex((logged) => logged >= step));
  const describe = (index) => {
    const read = lines.map((own) => ({ ...own, at: reading(own, xs[index]) })).filter(({ at }) => at >= 0);
    read.sort((a, b) => (b.values[b.at] ?? -Infinity) - (a.values[a.at] ?? -Infinity));
    const texts = distinctNumbers(read.map((own) => own.values[own.at]));
    return [html("strong", {}, `Step ${xs[index]}`), ...read.map(({ run, steps, at, interval }, row) =>
      html("div", { class: "reading-row" }, named(run), html("span", {}, texts[row],
        interval && html("span", { class: "quiet" }, ` (${number(interval[0][at])} to ${number(interval[1][at])})`), steps[at] !== xs[index] && ` at ${steps[at]}`)))];
  };
  const missing = runs.length - lines.length;
  return html("article", { class: `card signal overlay${isLarge ? " large" : ""}`, id: `metric-${metric}` },
    html("h3", {}, html("span", {}, breakable(metric)), missing > 0 && html("span", { class: "quiet" }, `${lines.length} of ${runs.length} runs`)),
    chart({
      label: `${metric} by step`, height: isLarge ? 340 : 200, xs, values, tight: true, nameX: String, describe,
      log: Boolean(view.log) && values.every((value) => value > 0),
      draw: (pen) => lines.map((own, index) => trace(pen, own, index / lines.length)),
    }));
}

// The loss is a result only where there is no reward.
function groupOf(metric, all, runs, worse) {
  // Of the pass rates only the largest k leads, since pass@1 is the accuracy.
  const [, set, k] = metric.match(/^(validation\/.*)pass(?:_k|@(\d+))$/) ?? [];
  const isLesser = (other) => other.startsWith(`${set}pass@`) && Number(other.slice(set.length + 5)) > (k ?? 0);
  if (set && (k === "1" || all.some(isLesser))) return GROUPS.find(({ id }) => id === "validation");
  const isOffline = runs.some(({ metrics }) => metrics["train/loss"] && !metrics["train/reward"]);
  const leads = (metric === "train/loss" && isOffline) || worse.some((signal) => METRICS_OF_SIGNAL[signal].test(metric));
  return leads ? GROUPS[0] : GROUPS.find(({ has }) => has.test(metric));
}

function highlight(look) {
  for (const series of main.querySelectorAll(".series")) {
    series.classList.toggle("faded", look !== undefined && series.dataset.look !== String(look));
  }
}

// `worse` names the signals of a regression, whose metrics come first.
function overlaysSection(runs, view, worse) {
  const words = (view.metric ?? "").toLowerCase().split(/\s+/);
  const rank = (metric) => (worse.some((signal) => METRICS_OF_SIGNAL[signal].test(metric)) ? -1 : (FIRST_METRICS.indexOf(metric) + 6) % 6);
  const all = [...new Set(runs.flatMap((run) => Object.keys(run.metrics)))].filter((metric) => !/\/pass@\d+_(low|high)$/.test(metric));
  const metrics = all.filter((metric) => words.every((word) => metric.toLowerCase().includes(word)))
    .sort((a, b) => rank(a) - rank(b) || a.startsWith("timing/") - b.startsWith("timing/") || a.localeCompare(b, "en", { numeric: true }));
  const grouped = Map.groupBy(metrics, (metric) => groupOf(metric, all, runs, worse));
  // The only data set would repeat the results.
  const sets = new Set(all.map((metric) => metric.match(/\/(dataset|env)\/[^/]+/)?.[0]).filter(Boolean));
  const isOpen = (own) => view.metric || (own.id === "datasets" ? sets.size > 1 : !own.closed);
  const group = (own) => html("details", { class: "metrics", id: `group-${own.id}`, open: isOpen(own) ? "" : null, "data-forced": view.metric },
    html("summary", {}, own.title, " ", html("span", { class: "quiet" }, grouped.get(own).length)),
    html("div", { class: "signals" }, grouped.get(own).map((metric) => overlay(metric, runs, view, metrics.length <= 3))));
  const switchTo = (id, text, isOn, changes) =>
    html("button", { id, "aria-pressed": String(isOn), onclick: () => adjust(changes) }, text);
  const entry = (run) => html("span", {
    tabindex: 0, id: `key-${run.name}`, onpointerenter: () => highlight(run.look), onfocus: () => highlight(run.look),
    onpointerleave: () => highlight(), onblur: () => highlight(),
  }, named(run));
  return html("section", { id: "charts" },
    html("div", { class: "bar" }, html("h2", {}, "Metrics by step"),
      searchBox("filter", "Filter metrics", view.metric, (metric) => adjust({ metric })),
      html("nav", { "aria-label": "Smoothing" }, html("span", { class: "quiet" }, "Smoothing"),
        SMOOTHINGS.map(([smooth, text]) => switchTo(`smooth-${text}`, text, (view.smooth ?? "") === smooth, { smooth }))),
      switchTo("log", "Log scale", Boolean(view.log), { log: !view.log && "1" })),
    html("div", { class: "key", role: "group", "aria-label": "Legend" }, runs.map(entry)),
    GROUPS.filter((own) => grouped.has(own)).map(group),
    !metrics.length && html("p", { class: "card empty" }, all.length ? "No metric has that in its name." : "No step has been logged."));
}
