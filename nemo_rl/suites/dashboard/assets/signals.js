// One card a signal: the run step by step against earlier nights, and below it the signal's level night by night.

function valueAt({ steps, values }, step) {
  const after = steps.findIndex((logged) => logged >= step);
  if (after < 0 || steps[after] === step) return values[after];
  if (!isKnown(values[after - 1]) || !isKnown(values[after])) return undefined;
  const share = (step - steps[after - 1]) / (steps[after] - steps[after - 1]);
  return values[after - 1] + share * (values[after] - values[after - 1]);
}

function stepChart(signal, run, reference, height = 180) {
  const curve = run.curves[signal];
  const others = reference.map((earlier) => earlier.curves[signal]).filter(Boolean);
  // The steps go on to where earlier nights ended, so that a run that stopped short looks it.
  const xs = [...curve.steps, ...(others.at(-1)?.steps.filter((step) => step > curve.steps.at(-1)) ?? [])];
  const spread = xs.map((step) => others.map((other) => valueAt(other, step)).filter(isKnown));
  const across = (pick) => spread.map((values) => (values.length ? pick(values) : undefined));
  const [lows, middles, highs] = [across((v) => Math.min(...v)), across(median), across((v) => Math.max(...v))];
  const phases = signal === "time" ? Object.entries(run.phases) : [];
  const stack = (depth) => curve.steps.map((_, index) => phases.slice(0, depth).reduce((sum, [, seconds]) => sum + seconds[index], 0));
  return chart({
    label: `${SIGNALS[signal].label} by step`,
    height,
    xs,
    values: [...curve.values, ...lows, ...highs],
    log: SIGNALS[signal].log,
    fromZero: phases.length > 0,
    nameX: String,
    draw: (pen) => [
      phases.map((_, depth) => pen.area(`phase phase-${depth}`, stack(depth), stack(depth + 1))),
      pen.area("band", lows, highs),
      pen.line("usual", middles),
      pen.line(`curve${run.worse.includes(signal) ? " worse" : ""}`, curve.values),
      curve.values.map((value, index) => value === null ? pen.rule("broken", index)
        : curve.steps.length <= 12 && pen.dot(`point${run.worse.includes(signal) ? " worse" : ""}`, index, value)),
    ],
    describe: (index) => [
      html("strong", {}, `Step ${xs[index]}: ${measure(signal, curve.values[index])}`),
      isKnown(lows[index]) && `Earlier: ${number(lows[index])} to ${measure(signal, highs[index])}`,
      ...phases.map(([name, seconds]) => seconds[index] >= 0.005 && `${name} ${number(seconds[index])} s`),
    ],
  });
}

function nightChart(signal, name, runs, selected) {
  const levels = runs.map((run) => (["unfinished", "running"].includes(run.state) ? undefined : run.levels[signal]));
  const edge = (side) => runs.map((run) => run.bands[signal]?.[side]);
  const band = runs[selected].bands[signal] ?? [];
  // A young band is too wide to scale by; its edges are kept in sight only when they are near.
  const near = band.filter((value) => Math.abs(value - band[1]) <= Math.abs(band[1]) * 0.6);
  const isFlagged = (run) => run.worse.includes(signal);
  return chart({
    label: `${SIGNALS[signal].label} by night`,
    height: 84,
    xs: [...runs.keys()],
    values: [...levels, ...near],
    log: SIGNALS[signal].log,
    nameX: (index) => shortDay(runs[index].key),
    draw: (pen) => [
      pen.area("band", edge(0), edge(2)),
      runs.map((run, index) => run.reconfigured && pen.rule("reconfigured", index)),
      pen.line("trend", levels),
      levels.map((level, index) => isKnown(level) && (isFlagged(runs[index]) || runs.length <= 40)
        && pen.dot(isFlagged(runs[index]) ? "point worse" : "point calm", index, level, 2.5)),
      isKnown(levels[selected]) ? pen.dot("selected", selected, levels[selected], 5.5) : pen.rule("selected", selected),
    ],
    describe: (index) => [
      html("strong", {}, `${nightOf(runs[index].key)}: ${measure(signal, levels[index])}`),
      runs[index].bands[signal] && `Band: ${number(edge(0)[index])} to ${measure(signal, edge(2)[index])}`,
      `${STATES[runs[index].state].label} ${shortCommit(runs[index].commit)}`,
    ],
    open: (index) => (location.hash = link({ recipe: name, run: runs[index].key })),
  });
}

function phaseCard(run, reference) {
  const typical = ({ phases }, phase) => median(phases[phase].slice(phases[phase].length > 1 ? 1 : 0));
  const isUsed = ([, phase]) => [run, ...reference].some(({ phases }) => phases[phase]?.some(Boolean));
  const rows = [...Object.keys(run.phases).entries()].filter(isUsed).map(([depth, phase]) => {
    const now = typical(run, phase);
    const earlier = reference.filter((other) => other.phases[phase]).map((other) => typical(other, phase));
    const change = earlier.length ? now - median(earlier) : undefined;
    const matters = run.worse.includes("time") && change > run.levels.time * 0.05;
    const seconds = (value) => value.toFixed(run.levels.time < 10 ? 2 : 1);
    const signed = (value) => (Number(seconds(value)) ? (value < 0 ? "−" : "+") : "") + seconds(Math.abs(value));
    return [
      [html("span", { class: `swatch phase-${depth}` }), phase],
      seconds(now),
      earlier.length ? `${seconds(Math.min(...earlier))} to ${seconds(Math.max(...earlier))}` : "–",
      html("span", { class: matters && "worse" }, earlier.length ? signed(change) : "–"),
    ];
  });
  return html("article", { class: "card signal", id: "phases" },
    html("h3", {}, "Step-time breakdown"), html("p", { class: "quiet" }, "seconds in the median step"),
    table(["Phase", "This run", "Earlier", "Change"], rows, { class: "figures" }));
}

function signalCard(signal, name, runs, selected, reference) {
  const run = runs[selected];
  const isWatched = runs.some(({ levels }) => signal in levels);
  const where = signal === "memory" && run.curves?.memory ? (run.on_gpus ? ", fullest GPU" : ", host") : "";
  const level = signal in run.levels && html("span", { class: run.worse.includes(signal) ? "figure worse" : "figure" },
    measure(signal, run.levels[signal]));
  return html("article", { class: "card signal", id: signal },
    html("h3", {}, SIGNALS[signal].label, level),
    html("p", { class: "quiet" }, SIGNALS[signal].level + where,
      run.bands[signal] && html("span", {}, `usually ${measure(signal, run.bands[signal][1])}`)),
    run.curves?.[signal] ? stepChart(signal, run, reference)
      : run.curves && html("p", { class: "empty" }, "This run did not log it."),
    isWatched && runs.length > 1 && nightChart(signal, name, runs, selected));
}

function signalsSection(name, runs, selected) {
  const run = runs[selected];
  const reference = (run.reference ?? []).map((index) => runs[index]);
  const card = (signal) => signalCard(signal, name, runs, selected, reference);
  const isLogged = (signal) => runs.some(({ levels }) => signal in levels);
  const other = reference.length && run.config_hash !== reference[0].config_hash ? " of the previous config" : "";
  const key = reference.length ? `Grey: the range of ${count(reference.length, "earlier healthy run")}${other}.` : "No earlier run to compare with.";
  return html("section", {},
    html("div", { class: "bar" }, html("h2", {}, "By step, and by night"), run.curves && html("span", { class: "quiet" }, key)),
    !run.curves && leftOut("curves", run),
    html("div", { class: "signals" },
      ["reward", "accuracy", "val_loss"].filter(isLogged).map(card),
      !isLogged("reward") && run.curves?.loss && card("loss"),
      ["error", "time"].filter(isLogged).map(card),
      Object.keys(run.phases ?? {}).length > 0 && phaseCard(run, reference),
      isLogged("memory") && card("memory"),
      ["length", "entropy", "gradient"].filter((signal) => run.curves?.[signal]).map(card)));
}

const leftOut = (what, run) =>
  html("p", { class: "notice" }, `To stay small, this page leaves out the ${what} of older runs. `,
    html("code", {}, `nemo-rl dashboard --until ${run.key.slice(0, 10)}`), " on the same history shows them, and a page of fewer recipes keeps more.");
