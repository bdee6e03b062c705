// The chosen runs' responses to one prompt, side by side.

// A short name for a link (FNV-1a), which does not depend on the runs that are chosen.
const promptId = (text) => [...text].reduce((hash, letter) => Math.imul(hash ^ letter.codePointAt(0), 16777619) >>> 0, 2166136261).toString(36);

// Each prompt with its answers, those first that most runs answered, and then validation's, which recur.
function promptsOf(runs) {
  const answers = runs.flatMap((run) => (run.samples ?? []).flatMap((step) =>
    groupsOf(step).map((group) => ({ run, group, kind: step.kind, step: step.step }))));
  const prompts = [...Map.groupBy(answers, ({ group }) => group[0].prompt)].map(([text, own]) => ({
    text, id: promptId(text), answers: own, runs: new Set(own.map(({ run }) => run)).size, isHeldOut: own.some(({ kind }) => kind === "val"),
  }));
  return prompts.sort((a, b) => b.runs - a.runs || b.isHeldOut - a.isHeldOut);
}

// A run shows its last answer up to the step.
function answerColumn(run, prompt, step, best) {
  const answer = prompt.answers.filter((own) => own.run === run && own.step <= step).sort((a, b) => a.step - b.step).at(-1);
  const column = (...content) => html("div", { class: `answer look-${run.look}` }, html("h3", {}, named(run)), content);
  if (!run.samples) return column(leftOut("responses", run));
  if (!answer) {
    const why = step <= run.branch?.step ? `It branched at step ${run.branch.step}.` : `The page has no response to this prompt up to step ${step}.`;
    return column(html("p", { class: "quiet" }, why));
  }
  const { group, group: [{ group_size: size, group_reward: mean }] } = answer;
  const shown = group.filter((own, index) => !index || own.response !== group[0].response || own.reward !== group[0].reward);
  return column(
    html("p", { class: "quiet" }, answer.step === step ? stepName(answer) : html("strong", {}, `${stepName(answer)}, its last before`),
      size > 1 && isKnown(mean) && ` · mean reward ${number(mean)} of ${size}`),
    shown.map((response, index) => responseBox(response, best, group.length > 1 && rankOf(group, index))));
}

function answersSection(runs, view) {
  const section = (...content) => html("section", { id: "samples" }, content);
  const title = html("h2", {}, "Responses to one prompt");
  const prompts = promptsOf(runs);
  if (!prompts.length) {
    const old = runs.find((run) => !run.samples && !trainsOffline(run.data));
    return old && section(title, leftOut("responses", old));
  }
  const prompt = prompts.find(({ id }) => id === view.prompt) ?? prompts[0];
  const steps = [...new Set(prompt.answers.map(({ step }) => step))].sort((a, b) => a - b);
  const step = steps.findLast((own) => own <= Number(view.at ?? Infinity)) ?? steps[0];
  const best = Math.max(...prompt.answers.flatMap(({ group }) => group.map(({ reward }) => reward ?? -Infinity)));
  const option = (own) => html("label", {},
    html("input", { type: "radio", name: "prompt", id: `prompt-${own.id}`, checked: own === prompt && "", onchange: () => go({ prompt: own.id }) }),
    html("span", { class: "excerpt" }, own.text.slice(0, 200)),
    html("span", { class: "quiet" }, own.isHeldOut ? (own.answers[0].group[0].dataset ?? "validation") : `step ${own.answers[0].step}`,
      own.runs < runs.length && ` · ${count(own.runs, "run")}`));
  const goTo = (at) => () => go({ prompt: prompt.id, at: String(at) });
  const neighbour = (id, text, at) => html("button", { id, "aria-label": `${id} step`, disabled: at === undefined && "", onclick: goTo(at) }, text);
  return section(
    html("div", { class: "bar" }, title),
    html("div", { class: "card" },
      view.prompt && view.prompt !== prompt.id && html("p", { class: "notice" }, "The page no longer has the link's prompt for these runs."),
      html("div", { class: "asking" },
        html("div", { class: "options", id: "prompts", role: "radiogroup", "aria-label": "Prompt" }, prompts.map(option)),
        html("div", {}, promptBox(prompt.answers[0].group[0]))),
      html("nav", { class: "steps", "aria-label": "Step" }, html("span", { class: "quiet" }, "Step"),
        steps.map((own) => html("button", { id: `at-${own}`, "aria-pressed": String(own === step), onclick: goTo(own) }, String(own))),
        neighbour("earlier", "←", steps[steps.indexOf(step) - 1]), neighbour("later", "→", steps[steps.indexOf(step) + 1])),
      html("div", { class: "answers" }, runs.map((run) => answerColumn(run, prompt, step, best)))));
}
