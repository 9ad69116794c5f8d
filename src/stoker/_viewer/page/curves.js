// The curves, with their marks, legend and tooltip.
"use strict";

const MARGIN = { l: 54, r: 14, t: 14, b: 28 };
const PLOT_SHARE = 0.96; // of the height; the rest is the strip of marks
const DENSE = 60; // more points than this get smoothing
const SKIPPED = "batch/skipped";
const DETAIL_RANK = 3;
const DASHES = ["solid", "dash", "dashdot", "longdash"];

let allSources = [];

const linesOf = (run, title) =>
  run.detail.charts.find((chart) => chart.title === title)?.lines ?? [];

const sourcesOf = (runs) =>
  unique(
    runs.flatMap((run) => run.detail.charts.flatMap(({ lines }) => lines.map((one) => one.source))),
  ).filter(Boolean);

const isAlone = () => shown.length === 1 && !isGrouped();
const isNoisy = (key) => view.smooth > 0 && !/^batch\/lr(\/|$)/.test(key);
const smoothingReach = (points) => (view.smooth ** 2 * points) / 20;

/** The sources that are off. Until the legend is used, groups with epochs show only their bands. */
function hiddenSources(runs = shown) {
  if (view.hide.length || !isGrouped() || !runs.some((run) => run.epoch > 2)) return view.hide;
  const hasHeldOut = sourcesOf(runs).some((name) => name !== "batch" && name !== "train");
  return hasHeldOut ? ["batch", "train"] : ["batch"];
}

/** Of one run's lines on a chart. A source that is off still shows where it is all there is. */
function wantedLines(all, hidden) {
  const on = all.filter((line) => !line.source || !hidden.includes(line.source));
  return on.length || (view.hide.length && all.length > 1) ? on : all.slice(-1);
}

/** Ask for the bands that the first charts will want, if `runs` have the keys of `example`. */
function askAhead(runs, example) {
  const hidden = hiddenSources([example]);
  const charts = example.detail.charts.filter(({ rank }) => rank < DETAIL_RANK);
  for (const { key } of charts.slice(0, 4).flatMap(({ lines }) => wantedLines(lines, hidden)))
    for (const run of runs) source.ask("sample", run, { key });
}

/** The opacity of a line in the background. On a dark page it takes more to be seen. */
function faintness() {
  const crowd = drawnItems().length;
  const onLight = crowd > COLORS ? 0.13 : crowd > 1 ? 0.22 : 0.3;
  return onLight * (document.documentElement.dataset.theme === "dark" ? 1.5 : 1);
}

/** Colour tells runs apart and dashes tell sources apart; for one run alone, colour does both. */
function lookOf(item, from) {
  const heldOut = allSources.filter((one) => one !== "batch" && one !== "train").indexOf(from);
  if (isAlone()) return { color: `run${(heldOut + 1) % COLORS}`, dash: "solid" };
  return {
    color: item.color,
    dash: from === "train" ? "dot" : DASHES[Math.max(0, heldOut) % DASHES.length],
  };
}

/** The points in view, and one more on each side. */
function inView(run, points) {
  const { first = 0, last = Infinity } = stepsInView(run);
  const place = (step) => firstAtLeast(points, step, ([at]) => at);
  return points.slice(Math.max(0, place(first) - 1), place(last + 1) + 1);
}

/** One line of a chart for a run. Its `path` is the line that the eye follows, by x. */
function runSeries(line) {
  const { run, key, points, means } = line;
  const gaps = points.filter(([, value]) => !isNumber(value));
  const basis = means ? [...means, ...gaps].sort((a, b) => a[0] - b[0]) : points;
  const isSmoothed = isNoisy(key) && points.length > DENSE && points.length - gaps.length > 1;
  const smooth = isSmoothed && smoothed(basis, smoothingReach(basis.length));
  const path = (smooth || points).map(([step, value]) => [toX(run, step), value]);
  return { ...line, item: run, samples: [line], smooth, path };
}

/** The stretches of a run's line that were rolled back, and are in view. */
function abandonedSeries({ run, key, source: from }) {
  const { first = 0, last = Infinity } = stepsInView(run);
  return (run.detail.abandoned ?? []).flatMap((stretch) => {
    const points = inView(run, own(stretch.points, key) ?? []);
    if (!points.length || stretch.last < first || stretch.first > last) return [];
    const path = points.map(([step, value]) => [toX(run, step), value]);
    return { item: run, run, key, source: from, points, path, isAbandoned: true };
  });
}

function lineTraces({ run, key, source: from, points, smooth, inBackground, leads, isAbandoned }) {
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
  const faint = faintness();
  if (isAbandoned) {
    const line = { color: themeColor(isAlone() ? "muted" : color), width: 1, dash: "3px,2px" };
    const mode = points.length > 1 ? "lines" : "markers";
    return [trace(points, 0.6, 1, { meta: "abandoned", mode, line, marker })];
  }
  // Only the skipped steps have this key, so a line would claim those between them too.
  if (key === SKIPPED) return [trace(points, 1, 0, { mode: "markers", marker })];
  const [bold, width] = shown.length > COLORS ? [from === "train" ? 0.6 : 1, 1.4] : [1, 2];
  if (points.length <= DENSE) {
    const isCrowded = shown.length > (from === "train" ? 1 : COLORS) && points.length > 1;
    const bare = points.length > DENSE / 2 || isCrowded;
    const mode = bare && points.every(([, value]) => isNumber(value)) ? "lines" : "lines+markers";
    const look = inBackground ? [1.5 * faint, 1] : [bold, width];
    return [trace(points, ...look, { mode, marker })];
  }

  // Dots show what a faint line would hide: a spike of one step, or a value between two gaps.
  const finite = points.filter(([, value]) => isNumber(value));
  const lonely = points.filter(
    ([, value], n) =>
      isNumber(value) && !isNumber(points[n - 1]?.[1]) && !isNumber(points[n + 1]?.[1]),
  );
  const dotted = [...spikes(finite), ...lonely];
  const dots = dotted.length
    ? [trace(dotted, 1, 0, { mode: "markers", marker, meta: "dots" })]
    : [];
  if (!smooth) {
    const look = inBackground ? [1.5 * faint, 1] : [bold, 1.6];
    return [trace(points, ...look), ...dots];
  }
  return [
    trace(points, inBackground ? faint : 1.5 * faint, 1),
    ...dots,
    trace(smooth, ...(inBackground && !leads ? [Math.min(2 * faint, 0.72), 1.2] : [bold, width]), {
      meta: "smoothed",
    }),
  ];
}

/** Events on the strip above a chart: each has an `x`, a `symbol`, a `color` and a `label`. */
function marksOf(run, samples) {
  const mark = (step, symbol, color, label, rule) => ({
    run,
    step,
    x: toX(run, step),
    symbol,
    color,
    label,
    rule,
  });
  const { resumes, checkpoints, abandoned } = run.detail;
  const { origin } = run;
  const ownColor = (other) => (isAlone() ? other : run.color);
  const notFinite = samples
    .filter((one) => one.run === run)
    .flatMap(({ key, points }) =>
      points
        .filter(([, value]) => !isNumber(value))
        .map(([step, value]) => mark(step, "x", "error", `${key} is ${value}`)),
    );
  const best = `best checkpoint, by ${checkpoints.best_key}`;
  const routine = [
    ...resumes.map((step) => mark(step, "triangle-right", ownColor("muted"), "resumed", true)),
    checkpoints.best != null && mark(checkpoints.best, "star", ownColor("good"), best),
  ];
  return [
    ...(hasRoutineMarks() ? routine : []),
    origin &&
      mark(
        origin.step,
        "diamond",
        ownColor("accent"),
        `forked from ${origin.parent ?? origin.run}`,
        true,
      ),
    ...(abandoned ?? []).map(({ first, last }) => {
      const label = `steps ${count(first)} to ${count(last)} were rolled back`;
      return mark(first, "triangle-left", ownColor("warning"), label);
    }),
    ...notFinite,
    ...troubles(run).map((one) =>
      mark(one.step, "triangle-down", one.severity, `${one.severity}: ${one.code}`, one.step > 0),
    ),
  ].filter(Boolean);
}

/** Among many runs, the marks of resumes and best checkpoints would hide those of trouble. */
const hasRoutineMarks = () => !isGrouped() && shown.length <= COLORS;

/** A mark for the highest point of each stretch that leaves the top of the chart. */
function overflowMarks({ item, run, key, source: from, points, isAbandoned }, top) {
  const peaks = [];
  let previous = -Infinity;
  points.forEach((point, n) => {
    if (!(isNumber(point[1]) && point[1] > top)) return;
    if (n - previous > points.length / (isAbandoned ? 1 : 30)) peaks.push(point);
    else if (point[1] > peaks.at(-1)[1]) peaks[peaks.length - 1] = point;
    previous = n;
  });
  return peaks.map(([step, value]) => ({
    run: item,
    step: run && step,
    x: run ? toX(run, step) : step, // A group's points are by x already.
    symbol: "triangle-up",
    color: isAbandoned ? "muted" : lookOf(item, from).color,
    label: `${key} ${isAbandoned ? "was" : "is"} ${formatNumber(value)}`,
    text: String(Number(value.toPrecision(2))),
  }));
}

async function curveFigure(card) {
  const hidden = hiddenSources();
  const wanted = shown.flatMap((run) =>
    wantedLines(linesOf(run, card.title), hidden).map((line) => ({ run, ...line })),
  );
  const route = isGrouped() ? "sample" : "curve";
  const turn = card.turn;
  const answers = await Promise.all(
    wanted.map(({ run, key }) => source.ask(route, run, { key, ...stepsInView(run) })),
  );
  if (turn !== card.turn || isGrouped() !== (route === "sample")) return {};
  const samples = wanted
    .map((line, n) => ({ ...line, ...answers[n] }))
    .filter((one) => !one.error)
    .map((one) => ({
      ...one,
      points: inView(one.run, one.points),
      means: one.means && inView(one.run, one.means),
    }));
  const series = isGrouped() ? groupSeries(samples) : samples.map(runSeries);
  series.sort((a, b) => (b.source === "batch") - (a.source === "batch"));
  for (const one of series) {
    const others = series.filter((other) => other.item === one.item && other !== one);
    one.inBackground = one.source === "batch" && others.length > 0;
    // In a run of one epoch, the others are only dots.
    one.leads = others.every(({ points }) => points.length < 2);
  }

  const range = xRange();
  const scale = uprightScale(card.title, series);
  // What was rolled back comes after the scale, as it would flatten the rest.
  const abandoned = isGrouped() ? [] : samples.flatMap(abandonedSeries);
  series.unshift(...abandoned);
  const top = scale.type === "log" ? 10 ** scale.range[1] : scale.range[1];
  const overflow = series.flatMap((one) => overflowMarks(one, top));
  // Marks that would cover each other are drawn once: a run may be NaN for thousands of steps.
  const spot = ({ x, symbol, color }) =>
    `${Math.round(((symbol === "x" ? 30 : 400) * (x - range[0])) / (range[1] - range[0]))} ${symbol} ${color}`;
  const everyMark = [...overflow, ...shown.flatMap((run) => marksOf(run, samples))].filter(
    ({ x }) => x >= range[0] && x <= range[1],
  );
  const marks = [
    ...new Map([...everyMark].reverse().map((one) => [spot(one), one])).values(),
  ].reverse();
  const gravity = ({ color }) => [...SEVERITIES].reverse().indexOf(color);
  marks.sort((a, b) => gravity(a) - gravity(b)); // the gravest are drawn on top
  const traces = series
    .flatMap((one) => (one.band ? bandTraces : lineTraces)(one).map((trace) => [one, trace]))
    .map(([{ item }, trace], n) => ({ ...trace, uid: `${item.color}-${n}` }))
    .sort((a, b) => (b.meta === "band") - (a.meta === "band"));
  traces.push({
    type: "scatter",
    uid: "marks",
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
  for (const run of unique(abandoned.map((one) => one.run))) {
    for (const { first, last } of run.detail.abandoned) {
      const place = {
        x0: toX(run, first),
        x1: toX(run, last),
        yref: "paper",
        y0: 0,
        y1: PLOT_SHARE,
      };
      const look = { fillcolor: themeColor("muted"), opacity: 0.08, line: { width: 0 } };
      shapes.push({ type: "rect", layer: "below", ...place, ...look });
    }
  }
  Object.assign(card, { series, marks: everyMark, range, scale });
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
        domain: [0, PLOT_SHARE],
        range: [...scale.range],
      },
      yaxis2: {
        overlaying: false,
        domain: [PLOT_SHARE, 1],
        range: [0, 1],
        visible: false,
        fixedrange: true,
      },
    },
  };
}

const curveGrid = new CardGrid($("#curves"), (title) => {
  const card = new ChartCard(title, curveFigure);
  card.plot.onpointermove = (pointer) => curveTooltip(card, pointer);
  card.plot.onpointerup = (pointer) =>
    pointer.pointerType === "touch" && curveTooltip(card, pointer);
  card.plot.addEventListener(
    "pointerleave",
    (pointer) => pointer.pointerType === "touch" || highlight(),
  );
  return card;
});

function drawLegend() {
  const sources = allSources.map((name) => {
    const { color, dash } = lookOf(shown[0], name);
    const style = `color:var(--${isAlone() ? color : "text"})`;
    const sample = make("i.sample", { style, "data-dash": name === "batch" ? "faint" : dash });
    const onclick = () => changeView({ hide: unique(["", ...toggled(hiddenSources(), name)]) });
    const attributes = {
      onclick,
      "aria-pressed": !hiddenSources().includes(name),
      "data-focus": name,
      title: "Show or hide",
    };
    return make("button.plain", attributes, sample, name);
  });
  const has = (test) => shown.some((run) => test(run.detail));
  const key = (symbol, label) => make("span.muted", {}, make("i.symbol", {}, symbol), label);
  const label = (item) => {
    const leaveOut = () =>
      toggleRuns(drawnItems().find(({ name }) => name === item.name).runs ?? [item]);
    const attributes = { title: "Leave out", "data-color": item.color, onclick: leaveOut };
    return make("button.plain", attributes, runLabel(item));
  };
  fill($("#chosen"), isAlone() ? [] : drawnItems().map(label));
  fill($("#legend"), [
    ...sources,
    shown.some((run) => troubles(run).length) && key("▼", "finding"),
    hasRoutineMarks() && has((run) => run.resumes.length) && key("►", "resumed"),
    hasRoutineMarks() && has((run) => run.checkpoints.best != null) && key("★", "best"),
    has((run) => run.origin) && key("◆", "forked"),
    has((run) => run.abandoned?.length) && key("◄", "rolled back"),
  ]);
}

function drawCurves() {
  allSources = sourcesOf(shown);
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
