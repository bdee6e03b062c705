// Charts in SVG, drawn at the width that they get, so that their text keeps its size.

const MARGIN = { left: 46, right: 12, top: 8, bottom: 20 };

function ticks(low, high, wanted) {
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const stride = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / stride);
  return Array.from({ length: Math.floor(high / stride) - first + 1 }, (_, index) => (first + index) * stride);
}

function verticalScale(values, { log, fromZero, tight }, height) {
  const warp = log ? (value) => Math.log10(Math.max(value, tight ? 0 : 1e-9)) : (value) => value;
  const known = values.filter(isKnown).map(warp);
  let [low, high] = known.length ? [Math.min(...known), Math.max(...known)] : [0, 1];
  const least = log ? 0.5 : (tight && high > low ? 0 : Math.abs(high) * 0.05 || 0.5);
  const room = Math.max((high - low) * 0.08, least - (high - low) / 2);
  [low, high] = [fromZero ? 0 : low - room, high + room];
  const span = height - MARGIN.top - MARGIN.bottom;
  const place = (value) => MARGIN.top + span * (1 - Math.min(Math.max((warp(value) - low) / (high - low), 0), 1));
  const wanted = span > 100 ? (tight ? 7 : 5) : 4;
  if (!log) return { place, ticks: ticks(low, high, wanted) };
  const decades = ticks(low, high, Math.min(wanted, high - low)).map((power) => 10 ** power);
  const between = [...decades.map((value) => value * 3), decades[0] * 0.3];
  const fine = high - low < 2 && span > 100 ? between.filter((value) => warp(value) > low && warp(value) < high) : [];
  return { place, ticks: [...decades, ...fine] };
}

// Runs of neighbouring indices at which `has` holds, so that a missing value leaves a gap.
function stretches(length, has) {
  const found = [[]];
  for (let index = 0; index < length; index++) {
    if (has(index)) found.at(-1).push(index);
    else found.push([]);
  }
  return found.filter((stretch) => stretch.length);
}

const isKnown = (value) => typeof value === "number";

function pen(xs, placeX, placeY) {
  const point = (values) => (index) => `${placeX(xs[index]).toFixed(1)},${placeY(values[index]).toFixed(1)}`;
  const path = (kind, values, draw) =>
    svg("path", { class: kind, d: stretches(xs.length, (index) => isKnown(values[index])).map(draw).join("") });
  return {
    line: (kind, values) => path(kind, values, (part) => `M${part.map(point(values)).join("L")}h0`),
    area: (kind, lows, highs) =>
      path(kind, lows, (part) => `M${[...part.map(point(highs)), ...part.map(point(lows)).reverse()].join("L")}Z`),
    at: (x, value) => [placeX(x), placeY(value)].map((pixels) => Math.round(pixels * 10) / 10),
    dot: (kind, index, value, r = 3) => svg("circle", { class: kind, cx: placeX(xs[index]), cy: placeY(value), r }),
    rule: (kind, index) =>
      svg("line", { class: kind, x1: placeX(xs[index]), x2: placeX(xs[index]), y1: MARGIN.top, y2: placeY(-Infinity) }),
  };
}

// spec: label, height, xs, values (that must fit), log, fromZero, tight (any range fills the height), nameX(x), draw(pen), describe(index), open(index).
function chart(spec) {
  const tip = html("div", { class: "tip", "aria-live": "polite" });
  const frame = html("div", { class: "chart", tabindex: 0, role: "group", "aria-label": spec.label }, tip);
  const { xs, height } = spec;
  frame.style.height = `${height}px`;
  let placeX, cursor, shown;

  function paint(width) {
    const [first, last] = xs.length > 1 ? [xs[0], xs.at(-1)] : [xs[0] - 1, xs[0] + 1];
    const y = verticalScale(spec.values, spec, height);
    const names = distinctNumbers(y.ticks);
    const [left, right] = [Math.max(MARGIN.left, ...names.map((name) => name.length * 7 + 6)), width - MARGIN.right];
    placeX = (x) => left + 4 + ((x - first) / (last - first)) * (right - left - 8);
    const levels = y.ticks.map((value, index) => [
      svg("line", { class: "level", x1: left, x2: right, y1: y.place(value), y2: y.place(value) }),
      svg("text", { x: left - 6, y: y.place(value) + 4, "text-anchor": "end" }, names[index]),
    ]);
    const marks = ticks(first, last, Math.max(Math.min(last - first, width / (spec.tight ? 60 : 80)), 1))
      .filter((x) => x >= xs[0] && x <= xs.at(-1))
      .map((x) => svg("text", { x: Math.min(placeX(x), width - 20), y: height - 4, "text-anchor": "middle" }, spec.nameX(x)));
    cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: height - MARGIN.bottom });
    const drawing = spec.draw(pen(xs, placeX, y.place));
    frame.replaceChildren(svg("svg", { width, height, "aria-hidden": true }, levels, marks, drawing, cursor), tip);
    if (frame.dataset.reading) show(Math.min(frame.dataset.reading, xs.length - 1));
  }

  function show(index) {
    shown = index;
    frame.dataset.reading = index ?? ""; // so that the next drawing of this chart can go on showing it
    frame.classList.toggle("reading", index !== undefined && Boolean(placeX));
    if (index === undefined || !placeX) return;
    const x = placeX(xs[index]);
    fill(cursor, { x1: x, x2: x }, []);
    tip.replaceChildren(...spec.describe(index).filter(Boolean).map((line) => html("div", {}, line)));
    const beside = x > frame.clientWidth / 2 ? x - tip.offsetWidth - 10 : x + 10;
    const { left: edge, bottom } = frame.getBoundingClientRect();
    frame.classList.toggle("low", bottom + tip.offsetHeight > innerHeight);
    tip.style.left = `${Math.max(Math.min(beside, main.getBoundingClientRect().right - 12 - edge - tip.offsetWidth), 12 - edge)}px`;
  }

  function nearest(event) {
    const distances = xs.map((x) => Math.abs(placeX(x) - event.clientX + frame.getBoundingClientRect().left));
    return distances.indexOf(Math.min(...distances));
  }

  function onkeydown(event) {
    const from = shown ?? xs.length - 1;
    const target = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: xs.length - 1 }[event.key];
    if (event.key === "Enter") spec.open?.(from);
    if (target === undefined || event.altKey) return;
    event.preventDefault();
    show(Math.min(Math.max(target, 0), xs.length - 1));
  }

  new ResizeObserver(() => frame.clientWidth && paint(frame.clientWidth)).observe(frame);
  frame.classList.toggle("opens", Boolean(spec.open));
  return fill(frame, {
    onkeydown,
    onpointermove: (event) => placeX && show(nearest(event)),
    onpointerleave: () => show(),
    onfocus: () => show(Math.min(frame.dataset.reading || Infinity, xs.length - 1)),
    onblur: () => show(),
    onclick: (event) => spec.open?.(nearest(event)),
  }, []);
}

function sparkline(values) {
  const [width, height] = [84, 20];
  const known = values.filter(isKnown);
  const [low, high] = [Math.min(...known, 0), Math.max(...known, 1e-9)];
  const placeX = (x) => 2 + (x / Math.max(values.length - 1, 1)) * (width - 4);
  const draw = pen([...values.keys()], placeX, (value) => height - 2 - ((value - low) / (high - low)) * (height - 4));
  return svg("svg", { width, height, "aria-hidden": true }, draw.line("spark", values));
}
