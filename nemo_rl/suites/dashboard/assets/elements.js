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
const link = (view) => "#" + new URLSearchParams(Object.entries(view).filter(([, value]) => value));

const runLink = (recipe, run) => html("a", { href: link({ recipe, run: run.key }) }, nightOf(run.key));

const currentView = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

const median = (values) => {
  const sorted = [...values].sort((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
};
