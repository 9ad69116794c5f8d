// The colours of runs and groups, by name: "run0", "run1" and so on. Hundreds differ.
"use strict";

const COLORS = 8; // So many are in the style sheet.
const palettes = new Map();

/** A colour in Oklab, where distance is what the eye sees. */
function oklab(rgb) {
  const linear = rgb.map((part) => (part / 255) ** 2.2);
  const mix = (values) => (row) => row.reduce((sum, weight, n) => sum + weight * values[n], 0);
  const cones = [
    [0.4122, 0.5363, 0.0514],
    [0.2119, 0.6807, 0.1074],
    [0.0883, 0.2817, 0.63],
  ].map(mix(linear));
  return [
    [0.2105, 0.7936, -0.0041],
    [1.978, -2.4286, 0.4506],
    [0.0259, 0.7828, -0.8087],
  ].map(mix(cones.map(Math.cbrt)));
}

/** Of the colours that stand out from the page, each is the furthest from all before it. */
function* furtherColors(isDark) {
  const [dimmest, lightest] = isDark ? [0.56, 0.92] : [0.38, 0.8];
  const labOf = (hex) => oklab([1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
  const choices = Array.from({ length: 1000 }, (_, n) => String(n).padStart(3, "0"))
    .map((digits) => `#${digits.replace(/./g, (n) => (28 * n).toString(16).padStart(2, "0"))}`)
    .map((hex) => ({ hex, lab: labOf(hex), gap: Infinity }))
    .filter(({ lab: [l, a, b] }) => l > dimmest && l < lightest && Math.hypot(a, b) < 0.2);
  for (let place = 0; ; place++) {
    const hex =
      place < COLORS
        ? themeColor(`run${place}`)
        : choices.reduce((a, b) => (b.gap > a.gap ? b : a)).hex;
    const lab = labOf(hex);
    for (const one of choices)
      one.gap = Math.min(one.gap, Math.hypot(...one.lab.map((part, n) => part - lab[n])));
    yield hex;
  }
}

/** Make sure that the present theme has `wanted` colours. */
function provideColors(wanted) {
  const { theme } = document.documentElement.dataset;
  if (wanted <= COLORS) return;
  if (!palettes.has(theme)) {
    const sheet = document.head.appendChild(make("style"));
    palettes.set(theme, { sheet, colors: [], more: furtherColors(theme === "dark") });
  }
  const { sheet, colors, more } = palettes.get(theme);
  if (colors.length >= wanted) return;
  while (colors.length < wanted) colors.push(more.next().value);
  const rules = colors.map((color, n) => `--run${n}:${color}`);
  sheet.textContent = `:root[data-theme="${theme}"]{${rules.join(";")}}`;
}

function colorOf(name) {
  return grouping.byRun.get(name)?.color ?? `run${view.run.indexOf(name)}`;
}

let highlighted;
const highlightSheet = document.head.appendChild(make("style"));

/** Bring out the run or group of one colour in the table, the legend and every chart. */
function highlight(color) {
  highlighted = color;
  const isDrawn = drawnItems().length > 1 && drawnItems().some((item) => item.color === color);
  // Plotly makes a trace's `uid` part of its class.
  const rules = `
    #curves .scatterlayer .trace:not([class*="trace${color}-"], .tracemarks) path {
      stroke-opacity: 0.15 !important; fill-opacity: 0.15 !important }
    #chosen [data-color]:not([data-color="${color}"]) { opacity: 0.4 }
    #runs tr[data-color="${color}"] td { background: color-mix(in srgb, var(--${color}) 14%, var(--card)) }`;
  fill(highlightSheet, [isDrawn && rules]);
}

for (const type of ["pointerover", "focusin"]) {
  addEventListener(type, ({ target, pointerType }) => {
    const isMeant = pointerType ? pointerType !== "touch" : target.matches?.(":focus-visible");
    if (!target.closest?.("#curves .plot"))
      highlight(isMeant && target.closest("[data-color]")?.dataset.color);
  });
}
