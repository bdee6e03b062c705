// Keeping the reader's place while a view is drawn anew: the focus, what is open, and how far everything is scrolled.

// Gives a function that finds the element's counterpart in the next drawing, by the nearest id and the way from there.
function counterpart(element) {
  const named = element.closest("[id]") ?? main;
  const way = [];
  for (let own = element; own !== named; own = own.parentElement) way.unshift([...own.parentElement.children].indexOf(own));
  return () => way.reduce((parent, index) => parent?.children[index], named === main ? main : document.getElementById(named.id));
}

// What stays where it is on the screen when something above it grows: what has the focus, or else the first in sight.
function anchorOf(focused) {
  const isInSight = (element) => {
    const { top, height } = element.getBoundingClientRect();
    return height > 0 && top >= 0 && top < innerHeight && !element.closest(".key");
  };
  return scrollY > 0 && [focused, ...main.querySelectorAll("[id]")].find((element) => element && isInSight(element));
}

// Gives the function that returns there. Boxes stay scrolled and charts read only if the view is the same, with new data.
function notePlace(isSameView) {
  const focused = main.contains(document.activeElement) && document.activeElement !== main && document.activeElement;
  const kept = (elements, read, write) => [...elements].map((element) => {
    const [find, value] = [counterpart(element), read(element)];
    return () => find() && write(find(), value);
  });
  const scrolled = [...main.querySelectorAll(isSameView ? "pre, .scroll, .strip, .options, .key" : ".options, .key")];
  const steps = [
    ...kept(main.querySelectorAll("details:not([data-forced])"), (own) => own.open, (own, open) => (own.open = open || own.hasAttribute("data-forced"))),
    ...kept(scrolled, (own) => [own.scrollLeft, own.scrollTop], (own, at) => own.scrollTo(...at)),
    ...kept(isSameView ? main.querySelectorAll(".chart.reading") : [], (own) => own.dataset.reading, (own, at) => (own.dataset.reading = at)),
  ];
  const findFocused = focused && (focused.matches(".strip .cell") ? () => main.querySelector(".cell[aria-current]") : counterpart(focused));
  const caret = focused && focused.matches("[type=search]") && [focused.selectionStart, focused.selectionEnd];
  const anchor = anchorOf(focused);
  const [findAnchor, top, scroll] = [anchor && counterpart(anchor), anchor && anchor.getBoundingClientRect().top, scrollY];
  return () => {
    steps.forEach((step) => step());
    const again = findFocused && findFocused();
    (again && !again.disabled ? again : main).focus({ preventScroll: true });
    if (again && caret) again.setSelectionRange(...caret);
    scrollTo(0, scroll);
    if (anchor && findAnchor()) scrollBy(0, findAnchor().getBoundingClientRect().top - top);
  };
}
