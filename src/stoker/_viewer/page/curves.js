// The curves, with their marks, legend and tooltip.
"use strict";

const MARGIN = { l: 54, r: 14, t: 14, b: 28 };
const DENSE = 60; // more points than this get smoothing
const DETAIL_RANK = 3;
const DASHES = ["solid", "dash", "dashdot", "longdash"];

const linesOf = (run, title) =>
  run.detail.charts.find((chart) => chart.title === title)?.lines ?? [];

function allSources() {
  const lines = shown.flatMap((run) => run.detail.charts.flatMap((chart) => chart.lines));
  return unique(lines.map((line) => line.source).filter(Boolean));
}

/** Colour tells runs apart and dashes tell sources apart; for one run alone, colour does both. */
function lookOf(run, from) {
  const heldOut = allSources()
    .filter((one) => one !== "batch" && one !== "train")
    .indexOf(from);
  if (shown.length === 1) return { color: `run${(heldOut + 1) % COLORS}`, dash: "solid" };
  return {
    color: run.color,
    dash: from === "train" ? "dot" : DASHES[Math.max(0, heldOut) % DASHES.length],
  };
}

/** The points in view, and one more on each side. */
function inView(run, points) {
  const { first = 0, last = Infinity } = stepsInView(run);
  const place = (step) => firstAtLeast(points, step, ([at]) => at);
  return points.slice(Math.max(0, place(first) - 1), place(last + 1) + 1);
}

function lineTraces({ run, key, source: from, points, means, inBackground }) {
  const { color, dash } = lookOf(run, from);
  const trace = (some, opacity, width, style = {}) => ({
    type: "scatter",
    name: plotlyText(`${run.name} ${key}`),
    x: some.map(([step]) => toX(run, step)),
    y: some.map(([, value]) => (isNumber(value) ? value : null)),
    mode: "lines",
    line: { color: themeColor(color), width, dash, simplify: false },
    opacity,
    ...style,
  });
  const marker = { color: themeColor(color), size: 5 };
  const crowded = shown.length > 1;
  if (points.length <= DENSE) {
    const bare = points.length > DENSE / 2 || (from === "train" && crowded && points.length > 1);
    const mode = bare && points.every(([, value]) => isNumber(value)) ? "lines" : "lines+markers";
    return [trace(points, inBackground ? 0.4 : 1, inBackground ? 1 : 2, { mode, marker })];
  }

  // Dots show what a faint line would hide: a spike of one step, or a value between two gaps.
  const finite = points.filter(([, value]) => isNumber(value));
  const lonely = points.filter(
    ([, value], n) =>
      isNumber(value) && !isNumber(points[n - 1]?.[1]) && !isNumber(points[n + 1]?.[1]),
  );
  const dots = trace([...spikes(finite), ...lonely], 1, 0, {
    mode: "markers",
    marker,
    meta: "dots",
  });
  const faint = crowded ? 0.2 : 0.3;
  const noisy = finite.length > 1 && !/^batch\/lr(\/|$)/.test(key);
  if (!view.smooth || !noisy)
    return [trace(points, inBackground ? 1.5 * faint : 1, inBackground ? 1 : 1.6), dots];

  const basis = means ?? finite;
  const values = smoothed(
    basis.map(([, value]) => value),
    (view.smooth ** 2 * basis.length) / 20,
  );
  const smooth = basis.map(([step], n) => [step, values[n]]);
  const [opacity, width] = inBackground ? [2 * faint, 1.2] : [1, 2];
  return [
    trace(points, inBackground ? faint : 0.4, 1),
    dots,
    trace(smooth, opacity, width, { meta: "smoothed" }),
  ];
}

/** Events on the strip above a chart: each has an `x`, a `symbol`, a `color` and a `label`. */
function marksOf(run, series) {
  const mark = (step, symbol, color, label, rule) => ({
    run,
    step,
    x: toX(run, step),
    symbol,
    color,
    label,
    rule,
  });
  const { resumes, checkpoints } = run.detail;
  const ownColor = (other) => (shown.length > 1 ? run.color : other);
  const notFinite = series
    .filter((one) => one.run === run)
    .flatMap(({ key, points }) =>
      points
        .filter(([, value]) => !isNumber(value))
        .map(([step, value]) => mark(step, "x", "error", `${key} is ${value}`)),
    );
  return [
    ...resumes.map((step) => mark(step, "triangle-right", ownColor("muted"), "resumed", true)),
    ...(checkpoints.best == null
      ? []
      : [
          mark(
            checkpoints.best,
            "star",
            ownColor("good"),
            `best checkpoint, by ${checkpoints.best_key}`,
          ),
        ]),
    ...notFinite,
    ...troubles(run).map((one) =>
      mark(one.step, "triangle-down", one.severity, `${one.severity}: ${one.code}`, one.step > 0),
    ),
  ];
}

/**
 * A y range that leaves out the few batches that would flatten every other line, or null.
 * Those batches are marked at the top instead. A zoomed or logarithmic chart shows everything.
 */
function usefulRange(series) {
  if (view.log || currentZoom() || !series.some((one) => one.inBackground)) return null;
  const ends = series.flatMap((one) => extent(one.points, one.inBackground ? 0.01 : 0));
  const all = series.flatMap((one) => extent(one.points));
  const [low, high] = [Math.min(...all), Math.max(...ends)];
  const span = high - low;
  return span > 0 && Math.max(...all) > high + 2 * span
    ? [low - 0.05 * span, high + 0.15 * span]
    : null;
}

/** A mark for the highest point of each stretch that leaves the top of the chart. */
function overflowMarks({ run, key, source: from, points }, top) {
  const peaks = [];
  let previous = -Infinity;
  points.forEach((point, n) => {
    if (!(isNumber(point[1]) && point[1] > top)) return;
    if (n - previous > points.length / 30) peaks.push(point);
    else if (point[1] > peaks.at(-1)[1]) peaks[peaks.length - 1] = point;
    previous = n;
  });
  return peaks.map(([step, value]) => ({
    run,
    step,
    x: toX(run, step),
    symbol: "triangle-up",
    color: lookOf(run, from).color,
    label: `${key} is ${formatNumber(value)}`,
    text: String(Number(value.toPrecision(2))),
  }));
}

async function curveFigure(card) {
  const lines = shown.flatMap((run) => linesOf(run, card.title).map((line) => ({ run, ...line })));
  // A source that is switched off still shows where it is all that a run has.
  const isOn = (line) => !view.hide.includes(line.source);
  const wanted = lines.filter(
    (line) => isOn(line) || lines.filter((one) => one.run === line.run).length === 1,
  );
  const answers = await Promise.all(
    wanted.map(({ run, key }) => source.ask("curve", run, { key, ...stepsInView(run) })),
  );
  const series = wanted
    .map((line, n) => ({ ...line, ...answers[n] }))
    .filter((one) => !one.error)
    .map((one) => ({
      ...one,
      points: inView(one.run, one.points),
      means: one.means && inView(one.run, one.means),
    }));
  series.sort((a, b) => (b.source === "batch") - (a.source === "batch"));
  for (const one of series) {
    one.inBackground =
      one.source === "batch" && series.some((other) => other.run === one.run && other !== one);
  }

  const range = xRange();
  const upright = uprightZoom(card.title) ?? usefulRange(series);
  const overflow =
    upright && !view.log ? series.flatMap((one) => overflowMarks(one, upright[1])) : [];
  const marks = [...overflow, ...shown.flatMap((run) => marksOf(run, series))].filter(
    ({ x }) => x >= range[0] && x <= range[1],
  );
  const gravity = ({ color }) => [...SEVERITIES].reverse().indexOf(color);
  marks.sort((a, b) => gravity(a) - gravity(b)); // the gravest are drawn on top
  const traces = series.flatMap(lineTraces);
  traces.push({
    type: "scatter",
    meta: "marks",
    mode: "markers+text",
    text: marks.map(({ text }) => text ?? ""),
    textposition: "bottom right",
    textfont: { color: marks.map(({ color }) => themeColor(color)) },
    yaxis: "y2",
    cliponaxis: false,
    x: marks.map(({ x }) => x),
    y: marks.map(() => 1),
    marker: {
      symbol: marks.map(({ symbol }) => symbol),
      color: marks.map(({ color }) => themeColor(color)),
      size: marks.map(({ symbol }) => (symbol === "x" || symbol === "triangle-up" ? 8 : 11)),
      line: { width: 0 },
      opacity: 1,
    },
  });
  const shapes = marks
    .filter(({ rule }) => rule)
    .map(({ x, color }) => ({
      type: "line",
      x0: x,
      x1: x,
      yref: "paper",
      y0: 0,
      y1: 1,
      layer: "below",
      opacity: 0.7,
      line: { color: themeColor(color), width: 1, dash: "dot" },
    }));
  const positive = series.some(({ points }) => points.some(([, value]) => value > 0));
  const scale =
    view.log && positive ? { type: "log", minorloglabels: "complete" } : { type: "linear" };
  Object.assign(card, { series, marks, range });
  return {
    traces,
    message: answers.find((answer) => answer.error)?.error,
    layout: {
      ...baseLayout(range, card.plot.clientWidth),
      height: card.plot.clientHeight,
      margin: MARGIN,
      hovermode: false,
      shapes,
      yaxis: {
        ...axisStyle(),
        ...scale,
        nticks: 7,
        domain: [0, 0.96],
        ...(upright ? { range: upright } : { autorange: true }),
      },
      yaxis2: {
        overlaying: false,
        domain: [0.96, 1],
        range: [0, 1],
        visible: false,
        fixedrange: true,
      },
    },
  };
}

function curveTooltip(card, pointer) {
  if (!card.series || pointer.buttons) return hideTooltip();
  const box = card.plot.getBoundingClientRect();
  const [from, to] = card.range;
  const perPixel = (to - from) / (box.width - MARGIN.l - MARGIN.r);
  const x = from + (pointer.clientX - box.left - MARGIN.l) * perPixel;
  if (x < from || x > to) return hideTooltip();
  card.plot.style.setProperty("--cursor", `${pointer.clientX - box.left}px`);

  const row = (color, run, label, value, step) =>
    make(
      "tr",
      {},
      make(
        "td",
        {},
        make("i.dot", { style: `color:var(--${color})` }),
        shown.length > 1 && `${run.name} · `,
        label,
      ),
      make("td.number", {}, make("b", {}, value)),
      make("td.number.muted", {}, count(step)),
    );
  const rows = card.marks
    .filter((mark) => Math.abs(mark.x - x) <= 7 * perPixel)
    .slice(-4)
    .map((mark) => row(mark.color, mark.run, mark.label, "", mark.step));
  for (const { run, key, source: name, points } of card.series) {
    if (!points.length || x > toX(run, run.step) + 7 * perPixel) continue;
    // Of the points under the pointer the highest is named, so that a spike is easy to hit.
    const distance = ([step]) => Math.max(Math.abs(toX(run, step) - x), 2 * perPixel);
    const [step, value] = points.reduce((a, b) =>
      (distance(b) - distance(a) || a[1] - b[1]) < 0 ? b : a,
    );
    rows.push(row(lookOf(run, name).color, run, name || key, formatNumber(value), step));
  }
  showTooltip(pointer, [make("b", {}, describeX(x)), make("table", {}, rows)]);
}

const curveGrid = new CardGrid($("#curves"), (title) => {
  const card = new ChartCard(title, curveFigure);
  card.plot.onpointermove = (pointer) => curveTooltip(card, pointer);
  card.plot.onclick = (pointer) => curveTooltip(card, pointer);
  return card;
});

function drawLegend() {
  const sources = allSources().map((name) => {
    const { color, dash } = lookOf(shown[0], name);
    const style = `color:var(--${shown.length > 1 ? "text" : color})`;
    const sample = make("i.sample", { style, "data-dash": name === "batch" ? "faint" : dash });
    const onclick = () => changeView({ hide: toggled(view.hide, name) });
    const attributes = {
      onclick,
      "aria-pressed": !view.hide.includes(name),
      "data-focus": name,
      title: "Show or hide",
    };
    return make("button.plain", attributes, sample, name);
  });
  const has = (test) => shown.some((run) => test(run.detail));
  const key = (symbol, label) => make("span.muted", {}, make("i.symbol", {}, symbol), label);
  const runs = shown.map((run) =>
    make(
      "button.plain",
      { title: "Leave this run out", onclick: () => toggleRun(run.name) },
      runLabel(run),
    ),
  );
  fill($("#chosen"), shown.length > 1 ? runs : []);
  fill($("#legend"), [
    ...sources,
    shown.some((run) => troubles(run).length) && key("▼", "finding"),
    has((run) => run.resumes.length) && key("►", "resumed"),
    has((run) => run.checkpoints.best != null) && key("★", "best"),
  ]);
}

function drawCurves() {
  const ranks = new Map(
    shown.flatMap((run) => run.detail.charts.map(({ title, rank }) => [title, rank])),
  );
  const titles = [...ranks.keys()].sort((a, b) => ranks.get(a) - ranks.get(b) || byText(a, b));
  const main = titles.filter((title) => ranks.get(title) < DETAIL_RANK);
  const rest = main.length ? titles.length - main.length : 0;
  $("#more-charts").hidden = !rest;
  $("#more-charts").textContent = view.more ? "Fewer charts" : plural(rest, "more chart");
  drawLegend();
  return curveGrid.show(view.more || !rest ? titles : main);
}
