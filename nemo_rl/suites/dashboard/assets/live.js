// Following `nemo-rl dashboard --watch`, whose two scripts call receiveState and receiveData.

const WATCHED = JSON.parse(document.getElementById("watched").textContent);
const POLL_MS = 1000;
let newestVersion, isPressed = false;

function waitingPage() {
  document.title = "Waiting for a run";
  return [html("h1", {}, "No run has started yet"), html("p", { class: "quiet" }, "It will show here by itself.")];
}

function showLive(state, text, notes = []) {
  const holder = document.getElementById("live");
  holder.hidden = false;
  holder.replaceChildren(badge(state, text), ...notes.map((note) => html("p", { class: "notice" }, note)));
}

function receiveState({ version, notes, checked }) {
  newestVersion = version;
  showLive("running", `Live · checked at ${new Date(checked * 1000).toLocaleTimeString("en-GB")}`, notes);
}

// Drawing anew would drop a click, a drag or a selection, so the data waits for those to end.
const isBusy = () => isPressed || (!getSelection().isCollapsed && !document.activeElement.matches("input"));

function receiveData(version, { overview, recipes }) {
  if (isBusy()) return;
  [WATCHED.version, OVERVIEW, packed] = [version, overview, recipes];
  unpacked.clear();
  render();
}

const load = (name) => new Promise((done) => {
  const end = ({ type, target }) => (target.remove(), done(type === "load"));
  document.head.append(html("script", { src: `${encodeURIComponent(WATCHED.folder)}/${name}?${Date.now()}`, onload: end, onerror: end }));
});

// It goes on after the command has ended, which may be started again.
async function poll() {
  await wholeFile;
  if (!(await load("state.js"))) showLive("unchecked", "No longer updating");
  else if (newestVersion !== WATCHED.version && !isBusy()) await load("data.js");
  setTimeout(poll, POLL_MS);
}

for (const type of ["pointerdown", "pointermove", "pointerup", "pointercancel"]) {
  addEventListener(type, (event) => (isPressed = event.buttons > 0));
}
