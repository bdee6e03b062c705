// The labels of states and signals, and the formatting of numbers, dates and commits.

const STATES = {
  passed: { letter: "p", mark: "", label: "Passed" },
  unchecked: { letter: "u", mark: "", label: "No checks" },
  running: { letter: "r", mark: "…", label: "Running or paused" },
  outside: { letter: "o", mark: "!", label: "Left its band" },
  failed: { letter: "f", mark: "×", label: "Failed" },
  unfinished: { letter: "x", mark: "–", label: "Did not finish" },
};

const ENDINGS = {
  open: "still open",
  recovered: "recovered",
  removed: "the check was changed or removed",
  accepted: "accepted as the usual level",
};

const SIGNALS = {
  reward: { label: "Reward", level: "mean of the last quarter" },
  accuracy: { label: "Accuracy", level: "last validation" },
  val_loss: { label: "Validation loss", level: "last validation" },
  error: { label: "Sampler-trainer error", level: "median of token_mult_prob_error − 1", log: true },
  time: { label: "Step time", level: "median step", unit: " s" },
  memory: { label: "Memory", level: "peak", unit: " GiB" },
  loss: { label: "Loss", level: "of the training batch" },
  length: { label: "Response length", level: "tokens" },
  entropy: { label: "Entropy", level: "of the sampled tokens" },
  gradient: { label: "Gradient norm", level: "before clipping" },
};

function number(value) {
  if (value === undefined) return "–";
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(1).replace(".0e", "e");
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
}

// With as many digits as it takes to tell them apart.
function distinctNumbers(values) {
  const kinds = (list) => new Set(list).size;
  const precise = (digits) => (value) =>
    isKnown(value) && value ? String(Number(value.toPrecision(digits))).replace(/^-?0\.000\d+$/, (text) => Number(text).toExponential()) : number(value);
  const forms = [number, ...[3, 4, 5, 6, 7, 8, 9, 10].map(precise)];
  return values.map(forms.find((form) => kinds(values.map(form)) === kinds(values)) ?? number);
}

const measure = (signal, value) => number(value) + (isKnown(value) ? (SIGNALS[signal].unit ?? "") : "");

const count = (amount, noun) => `${amount} ${noun}${amount === 1 ? "" : "s"}`;

const dateOf = (key) => new Date(`${key.slice(0, 10)}T12:00:00`);

const shortDay = (key) => dateOf(key).toLocaleDateString("en-GB", { day: "numeric", month: "short" });

const nightOf = (key) => key.slice(0, 10) + (key.length > 10 ? `, run ${key.slice(11)}` : "");

const shortCommit = (commit) => commit.replace(/^([0-9a-f]{10})[0-9a-f]+/, "$1");

const shellWord = (text) => (/^[\w.+-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

const badge = (state, label = STATES[state].label) => html("span", { class: `badge ${state}` }, label);

function runBadge(run) {
  if (run.state === "running" && run.phase) return badge("running", run.phase === "paused" ? "Paused" : "Running");
  if (run.state !== "failed") return badge(run.state);
  return badge("failed", FAULTS[run.checks.some((check) => !check.passed) ? "check" : run.first_nan ? "nan" : "script"].label);
}

const commitOf = (run) =>
  run.commit ? [html("code", { class: "commit", title: run.commit }, shortCommit(run.commit)), " ", run.subject] : [];

const checkValue = (check) => (isKnown(check.value) ? number(check.value) : (check.value ?? ""));

function levelAgainstBand(run, signal, times = 1) {
  const level = [html("strong", {}, SIGNALS[signal].label), ` ${times > 1 ? "rose again, to" : "is"} ${measure(signal, run.levels[signal])}`];
  if (!run.bands[signal]) return level;
  const [low, usual, high] = run.bands[signal];
  return [level, `; usually ${measure(signal, usual)}, with a band of ${number(low)} to ${measure(signal, high)}`];
}
