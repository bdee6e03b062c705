// A step's sampled responses, prompt by prompt.

const stepKey = ({ kind, step }) => `${kind}-${step}`;

const stepName = ({ kind, step }) => `${kind === "val" ? "Validation" : "Step"} ${step}`;

const groupsOf = (step) => [...Map.groupBy(step.responses, (response) => response.group).values()];

// SFT, DPO and reward models train on stored responses, and sample none.
const trainsOffline = ({ configs }) => configs.flatMap(Object.keys).some((key) => /^(sft|dpo|rm)\./.test(key));

function promptBox({ prompt, gold, dataset, row }) {
  const facts = [!row?.startsWith(dataset) && dataset, row, gold !== undefined && ["gold: ", html("code", {}, gold)]].filter(Boolean);
  return [html("pre", { class: "prompt" }, prompt),
    facts.length > 0 && html("p", { class: "quiet source" }, facts.map((fact, index) => [index > 0 && " · ", fact]))];
}

function responseBox(response, best, rank) {
  const state = response.reward > 0 && response.reward === best ? "passed" : "unchecked";
  const notes = Object.entries(response.components).map(([name, value]) => `${name} ${number(value)}`);
  if (response.finish_reason === "length") notes.unshift("cut off at the length limit");
  return html("div", { class: "response" },
    html("p", {},
      html("strong", { class: "rank" }, rank), " ",
      response.reward === null ? badge("failed", "Verifier failed") : badge(state, `Reward ${number(response.reward)}`),
      " ", html("span", { class: "quiet" }, notes.join(" · "))),
    html("pre", {}, response.response || html("em", { class: "quiet" }, "no text")),
    response.error && html("pre", { class: "error" }, response.error));
}

// A group holds its best response and then its worst.
function rankOf(group, index) {
  if (group.length === 1) return "Only response";
  return group[0].reward === group[1].reward ? "Tied" : ["Best", "Worst"][index];
}

function samplesSection(name, run, asked) {
  const section = (...content) => html("section", { id: "samples" }, content);
  const title = html("h2", {}, "Sampled responses");
  if (!run.samples) return section(title, leftOut("responses", run));
  if (!run.samples.length) return section(title, html("p", { class: "card empty" }, "This run left no responses."));
  const chosen = run.samples.find((step) => stepKey(step) === asked)
    ?? run.samples.findLast((step) => step.kind === "train") ?? run.samples.at(-1);
  const tabs = run.samples.map((step) => html("a", {
    class: "button", id: `step-${stepKey(step)}`, "aria-current": step === chosen && "true",
    href: link({ recipe: name, run: run.key, step: stepKey(step) }),
  }, stepName(step)));
  const best = Math.max(...chosen.responses.map((response) => response.reward ?? -Infinity));
  return section(
    html("div", { class: "bar" }, title, html("nav", { "aria-label": "Steps" }, tabs)),
    groupsOf(chosen).map((group) => html("article", { class: "card group" },
      promptBox(group[0]),
      html("div", { class: "responses" }, group.map((response, index) => responseBox(response, best, rankOf(group, index)))))),
    html("p", { class: "quiet" }, "The best and the worst response to each of the step's first prompts. Tied: all its responses scored the same."));
}
