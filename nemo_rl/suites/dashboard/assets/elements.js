// Every element is made here, and a string child always becomes a text node: no data is ever parsed as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function table(heads, rows, attributes = {}) {
  const head = html("thead", {}, html("tr", {}, heads.map((text) => html("th", { scope: "col" }, text))));
  const body = html("tbody", {}, rows.map((row) => html("tr", {}, row.map((cell) => html("td", {}, cell)))));
  return html("table", attributes, head, body);
}

// Rows of [name, value]. A row without a value is left out.
const definitions = (rows, attributes = {}) =>
  html("dl", attributes, rows.filter(([, value]) => value).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));

// A view is wholly described by the address's fragment, so every view can be linked to.
// `compare` is a list of runs, and an empty one is written too.
function link({ compare, ...rest }) {
  const runs = compare?.length === 0 ? [""] : (compare ?? []);
  return "#" + new URLSearchParams([...runs.map((name) => ["compare", name]), ...Object.entries(rest).filter(([, value]) => value)]);
}

const runLink = (recipe, run) => html("a", { href: link({ recipe, run: run.key }) }, nightOf(run.key));

function currentView() {
  const pairs = new URLSearchParams(location.hash.slice(1));
  return { ...Object.fromEntries(pairs), compare: pairs.has("compare") ? pairs.getAll("compare").filter(Boolean) : undefined };
}

const go = (changes) => (location.hash = link({ ...currentView(), ...changes }));

// For what is typed or dragged, which Back should not go through bit by bit.
function adjust(changes) {
  history.replaceState(null, "", link({ ...currentView(), ...changes }));
  render();
}

const median = (values) => {
  const sorted = [...values].sort((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
};
