// One score against the settings that differ: a panel for each setting, and a dot for each run.
"use strict";

const SWEEP = { left: 54, right: 14, top: 9, row: 215, below: 52, gap: 14, narrowest: 145 };
const MOST_PANELS = 12;
const MOST_CATEGORIES = 8;

const scoreColumns = () => tableColumns().filter((column) => column.isScore);
const scoredRuns = (score) => listedRuns.filter((run) => score.value(run) !== undefined);

/** Above this, a score would flatten all others, as that of a run that diverged does. */
function scoreCeiling(values) {
  const sorted = Float64Array.from(values.filter(isNumber)).sort();
  const [low, high] = [0.25, 0.75].map((share) => sorted[Math.floor(share * (sorted.length - 1))]);
  return view.log || !(high > low) ? Infinity : high + Math.max(10 * (high - low), Math.abs(high));
}

function chosenScore() {
  const scores = scoreColumns().filter((score) => scoredRuns(score).length > 2);
  const isAsked = ({ id }) => id === view.score;
  return scores.find(isAsked) ?? scores.find(({ id }) => id.startsWith("best:")) ?? scores[0];
}

/** How a setting's values lie along a panel: `place(value)`, and the axis. */
function settingAxis(values, width) {
  const distinct = unique(values).sort(byValue);
  const numbers = distinct.map(asNumber);
  if (distinct.length > MOST_CATEGORIES && numbers.every(Number.isFinite)) {
    const isLog = numbers[0] > 0 && numbers.at(-1) >= 20 * numbers[0];
    const ends = [numbers[0], numbers.at(-1)].map(Math.log10);
    const axis = isLog ? { type: "log", ...logTicks([ends[0], ends[0] + 7]) } : { nticks: 5 };
    return { place: asNumber, axis };
  }
  const longest = Math.max(...distinct.map((value = "not set") => value.length));
  const every = Math.ceil((distinct.length * Math.min(42, 10 + 6.5 * longest)) / width);
  const room = Math.max(6, Math.floor((width * every) / distinct.length / 6.5));
  const endsDiffer = unique(distinct.map((value) => value?.slice(1 - room))).length === distinct.length;
  const cut = (value) => (endsDiffer ? `…${value.slice(1 - room)}` : `${value.slice(0, room - 1)}…`);
  const label = (value = "not set") => {
    const isLong = value.length > room;
    if (isLong && Number.isFinite(asNumber(value))) return shortNumber(asNumber(value), 2);
    return plotlyText(isLong ? cut(value) : value);
  };
  const tickvals = distinct.map((_, n) => n).filter((n) => n % every === 0);
  const ticktext = tickvals.map((n) => label(distinct[n]));
  const axis = { range: [-0.5, distinct.length - 0.5], tickvals, ticktext, showgrid: false };
  return { distinct, place: (value) => distinct.indexOf(value), axis };
}

function sweepPanel(name, runs, score, width, axes, topValue) {
  const values = runs.map((run) => settingOf(run, name));
  const { distinct, place, axis } = settingAxis(values, width);
  const sharing = (value) => runs.filter((_, n) => values[n] === value);
  // Runs with the same value stand side by side.
  const offset = (run, value) => {
    const some = distinct ? sharing(value) : [run];
    return (some.indexOf(run) - (some.length - 1) / 2) * Math.min(0.1, 0.55 / some.length);
  };
  const isFinite = (run) => isNumber(score.value(run));
  const fits = (run) => isFinite(run) && score.value(run) <= topValue;
  const colors = runs.map((run) =>
    isFinite(run) ? (isChosen(run) ? colorOf(run.name) : "muted") : "error",
  );
  const dots = {
    type: "scatter",
    mode: "markers",
    name: plotlyText(name),
    hoverinfo: "none",
    cliponaxis: false,
    ...axes,
    x: runs.map((run, n) => place(values[n]) + offset(run, values[n])),
    y: runs.map((run) => (fits(run) ? score.value(run) : topValue)),
    marker: {
      size: runs.length > 40 ? 6 : 8,
      symbol: runs.map((run) => (fits(run) ? "circle" : isFinite(run) ? "triangle-up" : "x")),
      color: colors.map(themeColor),
      opacity: runs.map((run) => (isChosen(run) ? 0.9 : 0.45)),
      line: { width: 0 },
    },
  };
  const means = (distinct ?? []).flatMap((value, at) => {
    const { n, mean } = spread(sharing(value).map(score.value));
    return n > 1
      ? [
          [at - 0.36, mean],
          [at + 0.36, mean],
          [null, null],
        ]
      : [];
  });
  const bars = {
    type: "scatter",
    mode: "lines",
    meta: "means",
    hoverinfo: "skip",
    ...axes,
    x: means.map(([x]) => x),
    y: means.map(([, y]) => y),
    line: { color: themeColor("text"), width: 1.5 },
    opacity: 0.6,
  };
  return { traces: [bars, dots], axis };
}

function sweepFigure(card) {
  const score = chosenScore();
  if (!score) return {};
  const runs = scoredRuns(score);
  const varied = differingAmong(runs);
  const settings = varied.slice(0, MOST_PANELS);
  const values = runs.map(score.value);
  const ceiling = score.isLowerBetter ? scoreCeiling(values) : Infinity;
  const isTooHigh = (value) => isNumber(value) && value > ceiling;
  const points = values.filter((value) => !isTooHigh(value)).map((value) => [0, value]);
  const scale = uprightScale("", [{ points }]);
  const topValue = scale.type === "log" ? 10 ** scale.range[1] : scale.range[1];

  const width = card.plot.clientWidth - SWEEP.left - SWEEP.right;
  const rows = Math.ceil(settings.length / Math.max(1, Math.floor(width / SWEEP.narrowest)));
  const columns = Math.ceil(settings.length / rows);
  const [pitch, height] = [(width + SWEEP.gap) / columns, rows * SWEEP.row];
  const { xaxis, ...base } = baseLayout([0, 1], width);
  const layout = {
    ...base,
    plot_bgcolor: themeColor("hover"),
    height: height + SWEEP.top,
    margin: { l: SWEEP.left, r: SWEEP.right, t: SWEEP.top, b: 0 },
    hovermode: "closest",
    dragmode: false,
  };
  const traces = settings.flatMap((name, n) => {
    const [row, column, id] = [Math.floor(n / columns), n % columns, n ? n + 1 : ""];
    const axes = { xaxis: `x${id}`, yaxis: `y${id}` };
    const panel = sweepPanel(name, runs, score, pitch - SWEEP.gap, axes, topValue);
    const style = { ...axisStyle(), gridcolor: themeColor("line"), fixedrange: true };
    const font = { size: 12, color: themeColor("text") };
    layout[`xaxis${id}`] = {
      ...style,
      ...panel.axis,
      anchor: axes.yaxis,
      tickangle: 0,
      title: { text: plotlyText(name), font, standoff: 6 },
      domain: [(column * pitch) / width, Math.min(1, ((column + 1) * pitch - SWEEP.gap) / width)],
    };
    layout[`yaxis${id}`] = {
      ...style,
      ...scale,
      anchor: axes.xaxis,
      nticks: 6,
      ticklabelstandoff: 4,
      showticklabels: !column,
      domain: [1 - ((row + 1) * SWEEP.row - SWEEP.below) / height, 1 - row / rows],
    };
    return panel.traces;
  });

  card.onhover = ({ event, points: [{ pointNumber }] }) => {
    const run = runs[pointNumber];
    const facts = [
      [scoreLabel(score), make("b", {}, formatNumber(score.value(run)))],
      ...settings.map((name) => [name, settingOf(run, name) ?? "not set"]),
    ];
    const line = ([name, value]) =>
      make("tr", {}, make("td.muted", {}, name), make("td.number", {}, value));
    showTooltip(event, [make("b", {}, run.name), make("table", {}, facts.map(line))]);
  };
  fill(card.note, [
    `A dot is one of ${runs.length} listed runs, and a bar their mean.`,
    !values.every(isNumber) && " ✕ is NaN or inf.",
    values.some(isTooHigh) && " ▲ is off the scale.",
    varied.length > settings.length &&
      ` These are ${settings.length} of ${varied.length} settings.`,
  ]);
  return { traces, layout };
}

const scoreLabel = ({ id }) =>
  (id.startsWith("best:") ? `best ${id.slice(5)}` : `last ${id}`).replace("/metric/", "/");

const sweepGrid = new CardGrid($("#sweep"), (title) => {
  const card = new ChartCard(title, sweepFigure);
  const onchange = () => changeView({ score: card.choice.value });
  card.choice = make("select", { onchange, "aria-label": "Score against the settings" });
  card.note = make("span.muted");
  card.heading.replaceChildren(make("h3", {}, title), card.choice, card.note);
  return card;
});

function drawSweep() {
  const score = chosenScore();
  // It would stand between the charts of a run that is looked at alone.
  const isWanted = score && !isAlone() && differingAmong(scoredRuns(score)).length;
  const titles = isWanted ? ["Score by setting"] : [];
  $("#sweep").hidden = !titles.length;
  const drawn = sweepGrid.show(titles);
  for (const { choice } of sweepGrid.cards.values()) {
    const offered = scoreColumns().filter((one) => scoredRuns(one).length > 2);
    fill(
      choice,
      offered.map((one) => make("option", { value: one.id }, scoreLabel(one))),
    );
    choice.value = score.id;
  }
  return drawn;
}
