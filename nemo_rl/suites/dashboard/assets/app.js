// Showing the view that the address names, and the keys that work everywhere.

const main = document.querySelector("main");
let shownPage = null;
let renders = 0;

const NIGHT_KEYS = [["[ ]", "earlier, later"], ["/", "filter"], ["c", "compare"], ["Esc", "all recipes"], ["← → ↑ ↓", "move in a grid or chart"]];
const COMPARE_KEYS = [["c", "choose runs"], ["/", "filter metrics"], ["[ ]", "earlier, later responses"], ["← →", "move in a chart"], ["Esc", "all recipes"]];

const footer = (keys) => html("footer", {}, keys.map(([key, meaning]) => html("span", {}, html("kbd", {}, key), " ", meaning)));

// A page of log folders alone opens as their comparison.
function pageOf(view) {
  if (!OVERVIEW.recipes.length) return { id: "waiting", draw: waitingPage, keys: [] };
  if (view.recipe !== undefined) return { id: `recipe ${view.recipe}`, draw: recipePage, keys: NIGHT_KEYS };
  if (view.compare || !(OVERVIEW.has_history || view.view)) return { id: "compare", draw: comparePage, keys: COMPARE_KEYS };
  return { id: "overview", draw: overviewPage, keys: NIGHT_KEYS };
}

async function render() {
  const [turn, address, view] = [++renders, location.hash, currentView()];
  const page = pageOf(view);
  const content = await page.draw(view);
  if (turn !== renders) return;
  const staysPut = shownPage === page.id;
  const returnToPlace = staysPut && notePlace(main.dataset.view === address);
  main.replaceChildren();
  fill(main, { "data-view": address }, [content, footer(page.keys)]);
  shownPage = page.id;
  if (!staysPut) {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
    if (view.filter && page.id === "overview") showGrid();
    if (view.step || view.prompt) document.getElementById("samples")?.scrollIntoView();
  }
  showNewest();
  if (staysPut) returnToPlace();
}

addEventListener("keydown", (event) => {
  if (event.target.matches("[type=search]") || event.metaKey || event.ctrlKey !== event.altKey) return; // both: AltGr
  const action = {
    "[": () => document.getElementById("earlier")?.click(),
    "]": () => document.getElementById("later")?.click(),
    "/": () => document.getElementById("filter")?.focus(),
    c: () => document.getElementById("compare")?.click(),
    Escape: () => (location.hash = overviewAddress),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener("hashchange", render);
render();
if (WATCHED) poll();
