// Showing the view that the address names, and the keys that work everywhere.

const main = document.querySelector("main");
let shownView = null;

const footer = () =>
  html("footer", {}, [["[ ]", "earlier, later"], ["/", "filter"], ["Esc", "all recipes"], ["← → ↑ ↓", "move in a grid or chart"]]
    .map(([keys, meaning]) => html("span", {}, html("kbd", {}, keys), " ", meaning)));

async function render() {
  const [address, view, before] = [location.hash, currentView(), shownView];
  const content = view.recipe === undefined ? overviewPage(view) : await recipePage(view);
  if (location.hash !== address) return;
  const focused = document.activeElement;
  const scrolled = scrollY;
  main.replaceChildren();
  fill(main, { "data-view": address }, [content, footer()]);
  shownView = view;
  const staysPut = before !== null && before.recipe === view.recipe;
  const again = focused.matches(".cell") ? main.querySelector(".cell[aria-current]") : document.getElementById(focused.id);
  (staysPut && again ? again : main).focus({ preventScroll: true });
  scrollTo(0, staysPut ? scrolled : 0);
  if (view.filter && !staysPut && view.recipe === undefined) showGrid();
  showNewest();
  if (view.step && !staysPut) document.getElementById("samples")?.scrollIntoView();
}

addEventListener("keydown", (event) => {
  if (event.target.matches("input") || event.metaKey || event.ctrlKey !== event.altKey) return; // both: AltGr
  const action = {
    "[": () => document.getElementById("earlier")?.click(),
    "]": () => document.getElementById("later")?.click(),
    "/": () => document.getElementById("filter")?.focus(),
    Escape: () => (location.hash = overviewAddress),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener("hashchange", render);
render();
