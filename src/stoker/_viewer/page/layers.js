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
  // These differ between layers by orders of magnitude. The lowest few share a colour.
  const positive = Float64Array.from(values.filter((value) => value > 0)).sort();
  const smallest = positive[Math.floor(positive.length / 50)] ?? largest;
  const zmax = Math.ceil(Math.log10(largest));
  const zmin = Math.min(zmax - 1, Math.floor(Math.log10(smallest)));
  const gap = Math.ceil((zmax - zmin) / 4);
  const tickvals = Array.from({ length: 5 }, (_, n) => zmax - n * gap);
  const ticktext = tickvals.map((power) =>
    Math.abs(power) < 3 ? String(Number(`1e${power}`)) : `1e${power}`,
  );
  return {
    z: (value) => (value > 0 ? Math.log10(value) : null),
    hasNoZero: true,
    zmin,
    zmax,
    colorscale: "Viridis",
    ticks: { tickvals, ticktext },
  };
}

/** Each column reaches half-way to its neighbours. */
function columnEdges(xs, range) {
  if (xs.length === 1) return [-1, 1].map((side) => xs[0] + (side * (range[1] - range[0])) / 80);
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

  const { layers, types, steps, cells, error } = await source.ask("layers", run, {
    key,
    ...stepsInView(run),
  });
  card.grid = null;
  if (error) return { traces: [], layout: blankLayout(), message: error };
  const { z, ticks, hasNoZero, ...colors } = coloring(
    key.split("/")[1],
    cells.flat().filter(isNumber),
  );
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
    hoverinfo: "skip",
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
  const specials = [
    ["NaN", "nan", "NaN or inf"],
    ...(hasNoZero ? [[0, "zero", "zero"]] : []),
  ].filter(([value]) => cells.some((row) => row.includes(value)));
  for (const [value, color] of specials) {
    const colorscale = [0, 1].map((end) => [end, themeColor(color)]);
    const only = paint((cell) => (cell === value ? 1 : null));
    traces.push({ ...common, meta: color, colorscale, showscale: false, z: only });
  }
  fill(
    card.key,
    specials.map(([, color, label]) =>
      make("span", {}, make("i.dot", { style: `color:var(--${color})` }), label),
    ),
  );

  const findingsIn = (layer) =>
    run.detail.findings.filter(({ where }) => where === layer || where === `${layer}.weight`);
  const room = Math.floor(card.plot.clientWidth / 17);
  const named = layers
    .map((_, n) => n)
    .filter((n) => n % Math.ceil(layers.length / ROWS_NAMED) === 0);
  const clip = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);
  const labels = named.map((n) => {
    const type = types[n].length > room - 6 ? `${types[n].slice(0, room - 7)}…` : types[n];
    return [clip(layers[n], room - type.length), type, findingsIn(layers[n])[0]?.severity];
  });
  const tinted = (text, color) => `<span style="color:${themeColor(color)}">${text}</span>`;
  const ticktext = labels.map(([name, type, severity]) =>
    [severity && tinted("▼", severity), tinted(plotlyText(name), "text"), plotlyText(type)]
      .filter(Boolean)
      .join(" "),
  );
  const longest = Math.max(...labels.map(([a, b, mark]) => a.length + b.length + (mark ? 3 : 1)));
  const margin = { l: 18 + 6.2 * longest, r: 58, t: 6, b: 28 };

  const describe = (row, column) => {
    const value = cells[row][column] === "NaN" ? "NaN or inf" : formatNumber(cells[row][column]);
    return [
      make("div", {}, make("b", {}, layers[row]), make("span.muted", {}, ` ${types[row]}`)),
      make("div", {}, `${value || "not measured"} at step ${count(steps[column])}`),
      ...findingsIn(layers[row]).map(({ severity, code }) =>
        make(`span.badge.${severity}`, {}, code),
      ),
    ];
  };
  card.grid = steps.length && { rows: layers.length, edges, range, margin, describe };
  const base = baseLayout(range, card.plot.clientWidth);
  return {
    traces: steps.length ? traces : [],
    message: steps.length ? null : "No sample in this range.",
    layout: {
      ...base,
      height: Math.max(190, 34 + 15 * Math.min(layers.length, ROWS_NAMED)),
      margin: { ...margin, autoexpand: false },
      hovermode: false,
      xaxis: { ...base.xaxis, showgrid: false },
      yaxis: {
        range: [layers.length - 0.5, -0.5],
        fixedrange: true,
        showgrid: false,
        zeroline: false,
        tickvals: named,
        ticktext,
        ticklabelstandoff: 4,
      },
    },
  };
}

function blankLayout() {
  const hidden = { visible: false };
  return { ...baseLayout([0, 1], 0), height: 190, xaxis: hidden, yaxis: hidden };
}

/** Frame one cell and give its value. The pointer, a tap and the arrow keys all lead here. */
function showCell(card, row, column, pointer) {
  const { rows, edges, range, margin, describe } = card.grid;
  const box = card.plot.getBoundingClientRect();
  const width = box.width - margin.l - margin.r;
  const height = (box.height - margin.t - margin.b) / rows;
  const [left, right] = [edges[column], edges[column + 1]].map(
    (x) => margin.l + width * Math.min(1, Math.max(0, (x - range[0]) / (range[1] - range[0]))),
  );
  const top = margin.t + row * height;
  const place = { left, top, width: right - left, height };
  for (const [name, pixels] of Object.entries(place))
    card.plot.style.setProperty(`--${name}`, `${pixels}px`);
  card.cell = [row, column];
  const below = { clientX: box.left + left, clientY: box.top + top + height - 8 };
  showTooltip(pointer ?? below, describe(row, column));
}

function pointAtCell(card, pointer) {
  if (!card.grid || (pointer.buttons && pointer.pointerType === "mouse")) return;
  const { rows, edges, range, margin } = card.grid;
  const box = card.plot.getBoundingClientRect();
  const across = (pointer.clientX - box.left - margin.l) / (box.width - margin.l - margin.r);
  const down = (pointer.clientY - box.top - margin.t) / (box.height - margin.t - margin.b);
  const column = firstAtLeast(edges, range[0] + across * (range[1] - range[0]), (x) => x) - 1;
  const isInside = [across, down, column / (edges.length - 1)].every((x) => x >= 0 && x < 1);
  if (isInside) showCell(card, Math.floor(down * rows), column, pointer);
  else hideTooltip();
}

function moveCell(card, down = 0, across = 0) {
  if (!card.grid) return;
  const within = (place, size) => Math.max(0, Math.min(place, size - 1));
  const columns = card.grid.edges.length - 1;
  const [row, column] = card.cell ?? [0, columns - 1];
  showCell(card, within(row + down, card.grid.rows), within(column + across, columns));
}

const CELL_MOVES = new Map([
  ["ArrowUp", [-1, 0]],
  ["ArrowDown", [1, 0]],
  ["ArrowLeft", [0, -1]],
  ["ArrowRight", [0, 1]],
  ["Home", [0, -Infinity]],
  ["End", [0, Infinity]],
]);

function makeCellsReachable(card, label) {
  const { plot } = card;
  const follow = () => plot.matches(":focus-visible") && moveCell(card);
  Object.assign(plot, { tabIndex: 0, role: "application", onblur: hideTooltip, onfocus: follow });
  plot.ariaLabel = `${label} by layer and step. The arrow keys move between cells.`;
  plot.onpointermove = plot.onpointerup = (pointer) => pointAtCell(card, pointer);
  plot.onkeydown = (event) => {
    if (!CELL_MOVES.has(event.key) || event.altKey || event.metaKey) return;
    event.preventDefault();
    moveCell(card, ...CELL_MOVES.get(event.key));
  };
  // Taking the focus may scroll the page, which hides the tooltip.
  addEventListener("scroll", follow);
}

const layerGrid = new CardGrid($("#maps"), (monitor) => {
  const card = new ChartCard(monitor, layersFigure);
  const { label } = MONITORS.get(monitor);
  const others = () => view.map.filter((map) => !map.startsWith(`${monitor}/`));
  const onchange = () => changeView({ map: [...others(), card.choice.value] });
  card.choice = make("select", { onchange, "aria-label": `Statistic of ${label}` });
  card.key = make("span.keys.muted");
  card.heading.replaceChildren(make("h3", {}, label), card.choice, card.key);
  makeCellsReachable(card, label);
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
