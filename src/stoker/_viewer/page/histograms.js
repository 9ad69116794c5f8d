// Histograms over time: a column for each sample, darker where more of its values lie.
"use strict";

const HISTOGRAM_ROWS = 72;
const RUNS_WITH_HISTOGRAMS = 4;

/** A sample's share of values below `x`, and the reverse. Within a bin they are spread evenly. */
function distribution({ range: [low, high], counts }) {
  const sums = [0];
  for (const one of counts) sums.push(sums.at(-1) + one);
  const [total, width] = [sums.at(-1), (high - low) / counts.length];
  return {
    total,
    below(x) {
      if (x <= low || x >= high) return x <= low ? 0 : 1;
      const bin = Math.min(counts.length - 1, Math.floor((x - low) / width));
      return (sums[bin] + counts[bin] * ((x - low) / width - bin)) / total;
    },
    quantile(share) {
      const bin = firstAtLeast(sums, share * total, (sum) => sum) - 1;
      return low + width * (bin + (share * total - sums[bin]) / counts[bin]);
    },
  };
}

/** A monitor has a histogram for each layer under one title, and a key of the user's has one. */
const histogramOf = (run, title, layer) =>
  run.detail.histograms.find((one) => one.title === title && (one.layer ?? layer) === layer);
const histogramLayers = () =>
  unique(shown.flatMap((run) => run.detail.histograms.flatMap(({ layer }) => layer ?? [])));

function chosenLayer() {
  const layers = histogramLayers();
  return layers.includes(view.parameter) ? view.parameter : layers[0];
}

function runsWithHistograms(title) {
  const chosen = chosenLayer();
  return firstRuns(
    shown.filter((run) => histogramOf(run, title, chosen)),
    RUNS_WITH_HISTOGRAMS,
  );
}

function sampleTooltip(sample) {
  const { step, counts, range, caption } = sample;
  const [most, { total, quantile }] = [Math.max(...counts), distribution(sample)];
  const bars = counts.map((one) => make("i", { style: `height:${(100 * one) / most}%` }));
  const facts = `· ${plural(total, "value")}, median near ${shortNumber(quantile(0.5), 2)}`;
  return [
    make("div", {}, make("b", {}, `step ${count(step)} `), make("span.muted", {}, facts)),
    make("div", {}, caption),
    make("div.bars", {}, bars),
    make("div.ends.muted", {}, ...range.map((end) => make("span", {}, shortNumber(end, 3)))),
  ];
}

async function histogramFigure(card) {
  const [title, name] = JSON.parse(card.title);
  const runs = runsWithHistograms(title);
  const run = runs.find((one) => one.name === name);
  if (!run) return {};
  const { key, layer } = histogramOf(run, title, chosenLayer());
  fill(card.heading, [
    make("h3", { title }, layer ? (MONITORS.get(title)?.label ?? title) : title),
    layer && make("span.muted.clipped", {}, layer),
    shown.length > 1 && runLabel(run),
  ]);
  const ask = (one) => source.ask("histograms", one, { key, ...stepsInView(one) });
  const answers = await Promise.all(runs.map(ask));
  const { samples, error } = answers[runs.indexOf(run)];
  const height = 230;
  if (!samples?.length)
    return { traces: [], layout: { ...blankLayout(), height }, message: error ?? "No sample in this range." };

  // The runs share a scale, which a few outliers do not stretch.
  const everyone = answers.flatMap((answer) => answer.samples ?? []).map(distribution);
  let low = Math.min(...everyone.map((one) => one.quantile(0.005)));
  let high = Math.max(...everyone.map((one) => one.quantile(0.995)));
  const margin = (high - low || Math.abs(high) || 1) / 20;
  [low, high] = [low - margin, high + margin];
  const y = Array.from({ length: HISTOGRAM_ROWS + 1 }, (_, n) => low + (n * (high - low)) / HISTOGRAM_ROWS);
  const spreads = samples.map(distribution);
  const columns = spreads.map(({ below }) => {
    const shares = y.slice(1).map((top, n) => below(top) - below(y[n]));
    const most = Math.max(...shares);
    return shares.map((share) => (share > 0 ? share / most : null));
  });
  const xs = samples.map(({ step }) => toX(run, step));
  const x = columnEdges(xs, xRange());
  const colorscale = [
    [0, themeColor("card")],
    [1, themeColor(run.color)],
  ];
  const z = y.slice(1).map((_, row) => columns.map((column) => column[row]));
  const line = (share, dash) => ({
    x: xs,
    y: spreads.map(({ quantile }) => quantile(share)),
    mode: xs.length > 1 ? "lines" : "markers",
    line: { color: themeColor("text"), width: 1, dash },
    opacity: 0.6,
    hoverinfo: "skip",
  });
  card.onhover = ({ points, event }) =>
    showTooltip(event, sampleTooltip(samples[points[0].pointIndex[1]]));
  const range = currentZoom() ?? (runs.length > 1 ? xRange() : [Math.max(0, x[0]), x.at(-1)]);
  const base = baseLayout(range, card.plot.clientWidth);
  return {
    traces: [
      { type: "heatmap", x, y, z, zmin: -0.08, zmax: 1, colorscale, showscale: false, hoverinfo: "none" },
      line(0.05, "dot"),
      line(0.5, "solid"),
      line(0.95, "dot"),
    ],
    layout: {
      ...base,
      height,
      margin: { l: 58, r: 14, t: 8, b: 28, autoexpand: false },
      xaxis: { ...base.xaxis, showgrid: false, ticks: "" },
      yaxis: { ...axisStyle(), range: [low, high], fixedrange: true, nticks: 6, ticks: "", ticklabelstandoff: 4 },
    },
  };
}

const histogramGrid = new CardGrid($("#histogram-cards"), (id) => new ChartCard(id, histogramFigure));

function drawHistograms() {
  const titles = unique(shown.flatMap((run) => run.detail.histograms.map(({ title }) => title)));
  titles.sort((a, b) => MONITORS.has(b) - MONITORS.has(a)); // These follow the choice above them.
  const layers = histogramLayers();
  $("#histograms").hidden = !titles.length;
  $("#parameter").hidden = !layers.length;
  fill(
    $("#parameter"),
    layers.map((layer) => make("option", { value: layer }, layer)),
  );
  $("#parameter").value = chosenLayer();
  const ids = (title) => runsWithHistograms(title).map((run) => JSON.stringify([title, run.name]));
  const most = Math.max(0, ...titles.map((title) => ids(title).length));
  $("#histogram-cards").style.setProperty("--across", most > 1 ? most : 2);
  $("#histogram-runs").hidden = shown.filter((run) => run.detail.histograms.length).length <= RUNS_WITH_HISTOGRAMS;
  return histogramGrid.show(titles.flatMap(ids));
}

$("#parameter").onchange = (event) => changeView({ parameter: event.target.value });
