// Heat maps of the monitors' statistics: a row for each layer, a column for each sample.
"use strict";

const MONITORS = new Map([
  ["grads", { label: "Gradients", usual: "norm" }],
  ["activations", { label: "Activations", usual: "dead" }],
  ["updates", { label: "Updates", usual: "ratio" }],
  ["weights", { label: "Weights", usual: "std" }],
]);
const ROWS_NAMED = 40;

function layersRun() {
  const monitored = shown.filter((run) => run.detail.maps.length);
  const troubled = monitored.find((run) => run.detail.findings.some((finding) => finding.where));
  return monitored.find((run) => run.name === view.layers) ?? troubled ?? monitored[0];
}

const mapsOf = (run, monitor) => run.detail.maps.filter((map) => map.startsWith(`${monitor}/`));

/** How a statistic becomes a colour: `z(value)`, and the heat map's own settings. */
function coloring(statistic, values) {
  const largest = values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const [calm, alarm] = [themeColor("grid"), themeColor("error")];
  const z = (value) => value;
  if (["dead", "saturated"].includes(statistic)) {
    const colorscale = [
      [0, calm],
      [0.5, themeColor("run7")],
      [1, alarm],
    ];
    return { z, zmin: 0, zmax: 1, colorscale, ticks: { tickformat: ".0%", dtick: 0.5 } };
  }
  if (statistic === "nonfinite")
    return {
      z,
      zmin: 0,
      zmax: largest || 1,
      colorscale: [
        [0, calm],
        [1, alarm],
      ],
    };
  if (!["norm", "ratio", "std", "size"].includes(statistic) || !largest) {
    const colorscale = [
      [0, themeColor("run0")],
      [0.5, calm],
      [1, themeColor("run1")],
    ];
    return { z, zmin: -(largest || 1), zmax: largest || 1, colorscale };
  }
  // These differ between layers by orders of magnitude. Zero and the lowest few share a colour.
  const positive = Float64Array.from(values.filter((value) => value > 0)).sort();
  const smallest = positive[Math.floor(positive.length / 50)] ?? largest;
  const zmax = Math.ceil(Math.log10(largest));
  const zmin =
    Math.min(zmax, Math.floor(Math.log10(smallest))) -
    (values.includes(0) || smallest === 10 ** zmax);
  const gap = Math.ceil((zmax - zmin) / 4);
  const tickvals = Array.from({ length: 5 }, (_, n) => zmax - n * gap);
  const ticktext = tickvals.map((power) =>
    Math.abs(power) < 3 ? String(Number(`1e${power}`)) : `1e${power}`,
  );
  return {
    z: (value) => (value > 0 ? Math.log10(value) : zmin),
    zmin,
    zmax,
    colorscale: "Viridis",
    ticks: { tickvals, ticktext },
  };
}

/** Each column reaches half-way to its neighbours. */
function columnEdges(xs, range) {
  if (xs.length === 1) return [...range];
  const between = xs.slice(1).map((x, n) => (x + xs[n]) / 2);
  return [2 * xs[0] - between[0], ...between, 2 * xs.at(-1) - between.at(-1)];
}

async function layersFigure(card) {
  const run = layersRun();
  const offered = run ? mapsOf(run, card.title) : [];
  if (!offered.length) return {};
  const liked = [...view.map, `${card.title}/${MONITORS.get(card.title).usual}`];
  const key = liked.find((map) => offered.includes(map)) ?? offered[0];
  fill(
    card.choice,
    offered.map((map) => make("option", { value: map }, map.split("/")[1])),
  );
  card.choice.value = key;

  const { layers, steps, cells, error } = await source.ask("layers", run, {
    key,
    ...stepsInView(run),
  });
  if (error) return { message: error };
  const { z, ticks, ...colors } = coloring(key.split("/")[1], cells.flat().filter(isNumber));
  const edges = steps.length
    ? columnEdges(
        steps.map((step) => toX(run, step)),
        xRange(),
      )
    : [];
  const range = currentZoom() ?? (steps.length ? [Math.max(0, edges[0]), edges.at(-1)] : xRange());
  const y = Array.from({ length: layers.length + 1 }, (_, n) => n - 0.5);
  const common = {
    type: "heatmap",
    x: edges,
    y,
    hoverinfo: "none",
    ygap: layers.length <= ROWS_NAMED ? 1 : 0,
  };
  const paint = (shade) => cells.map((row) => row.map(shade));
  const colorbar = {
    thickness: 8,
    outlinewidth: 0,
    xpad: 6,
    ypad: 4,
    x: 1,
    ticklabeloverflow: "allow",
    ...ticks,
  };
  const traces = [
    { ...common, ...colors, colorbar, z: paint((cell) => (isNumber(cell) ? z(cell) : null)) },
  ];
  if (cells.some((row) => row.includes("NaN"))) {
    const colorscale = [
      [0, themeColor("nan")],
      [1, themeColor("nan")],
    ];
    traces.push({
      ...common,
      colorscale,
      showscale: false,
      z: paint((cell) => (cell === "NaN" ? 1 : null)),
    });
  }
  card.onhover = ({ event, points: [point] }) => {
    const [row, column] = point.pointNumber;
    const value = cells[row][column] === "NaN" ? "not finite" : formatNumber(cells[row][column]);
    showTooltip(event, [
      make("b", {}, layers[row]),
      make("div", {}, `${value || "no sample"} at step ${count(steps[column])}`),
    ]);
  };

  const room = Math.floor(card.plot.clientWidth / 20);
  const named = layers
    .map((_, n) => n)
    .filter((n) => n % Math.ceil(layers.length / ROWS_NAMED) === 0);
  const names = named.map((n) =>
    layers[n].length > room ? `…${layers[n].slice(1 - room)}` : layers[n],
  );
  const base = baseLayout(range, card.plot.clientWidth);
  return {
    traces: steps.length ? traces : [],
    message: steps.length ? null : "No sample in this range.",
    layout: {
      ...base,
      height: Math.max(190, 34 + 15 * Math.min(layers.length, ROWS_NAMED)),
      margin: {
        l: 20 + 6.4 * Math.max(...names.map((name) => name.length)),
        r: 58,
        t: 6,
        b: 28,
        autoexpand: false,
      },
      hovermode: "closest",
      xaxis: { ...base.xaxis, showgrid: false },
      yaxis: {
        range: [layers.length - 0.5, -0.5],
        fixedrange: true,
        showgrid: false,
        zeroline: false,
        tickvals: named,
        ticktext: names.map(plotlyText),
        ticklabelstandoff: 4,
      },
    },
  };
}

const layerGrid = new CardGrid($("#maps"), (monitor) => {
  const card = new ChartCard(monitor, layersFigure);
  const { label } = MONITORS.get(monitor);
  const others = () => view.map.filter((map) => !map.startsWith(`${monitor}/`));
  const onchange = () => changeView({ map: [...others(), card.choice.value] });
  card.choice = make("select", { onchange, "aria-label": `Statistic of ${label}` });
  card.heading.replaceChildren(make("h3", {}, label), card.choice);
  return card;
});

function drawLayers() {
  const run = layersRun();
  const monitored = shown.filter((one) => one.detail.maps.length);
  fill(
    $("#layers-run"),
    monitored.map(({ name }) => make("option", { value: name }, name)),
  );
  $("#layers-run").value = run?.name ?? "";
  $("#layers-run").hidden = !run || shown.length < 2;
  $("#no-layers").hidden = Boolean(run);
  return layerGrid.show(
    [...MONITORS.keys()].filter((monitor) => run && mapsOf(run, monitor).length),
  );
}

$("#layers-run").onchange = (event) => changeView({ layers: event.target.value });
