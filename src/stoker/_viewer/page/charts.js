// What curves and heat maps share: the x axis, its zoom, and cards that draw only when in sight.
"use strict";

const touchScreen = matchMedia("(pointer: coarse)");
let touchZoom = false;
let plotlyLoading;

/** Plotly takes long to start, so it starts while the server reads the first curves. */
function loadPlotly() {
  if (window.Plotly) return;
  return (plotlyLoading ??= new Promise((onload) => {
    const onerror = () => {
      plotlyLoading = null;
      setTimeout(() => onload(loadPlotly()), POLL_MILLISECONDS);
    };
    document.head.append(make("script", { src: "assets/plotly.min.js", onload, onerror }));
  }));
}

/** The axis and the zoom in force: the view's, as far as the shown runs allow them. */
let frame = { axis: "step", zoom: null, end: 1 };

const hasAxis = (axis) =>
  axis === "step" || shown.every((run) => !run.step || run.detail.axes[axis].length > 1);
const currentAxis = () => frame.axis;
const currentZoom = () => frame.zoom;

function fitFrame() {
  frame = { axis: hasAxis(view.x) ? view.x : "step" };
  const lastSteps = ({ step, detail }) => [
    step,
    ...detail.findings.map((one) => one.step),
    ...(detail.abandoned ?? []).map((one) => one.last),
  ];
  frame.end = Math.max(0, ...shown.map((run) => toX(run, Math.max(...lastSteps(run))))) || 1;
  // A zoom that lies beyond the end of every run would leave the charts empty.
  frame.zoom = frame.axis === view.x && view.zoom[0] < frame.end ? view.zoom : null;
}

function toX(run, step) {
  const axis = currentAxis();
  return axis === "step" ? step : interpolate(run.detail.axes[axis], 0, step);
}

/** The steps of `run` that are in view, as the server takes them. */
function stepsInView(run) {
  const [axis, zoom] = [currentAxis(), currentZoom()];
  if (!zoom) return {};
  const steps = zoom.map((x) => (axis === "step" ? x : interpolate(run.detail.axes[axis], 1, x)));
  const [first, last] = steps.map((step) => Math.min(Math.max(step, 0), Number.MAX_SAFE_INTEGER));
  return { first: Math.floor(first), last: Math.ceil(last) };
}

const xRange = () => currentZoom() ?? [-0.012 * frame.end, 1.015 * frame.end];

function describeX(x) {
  const axis = currentAxis();
  if (axis === "time") return formatDuration(Math.max(0, x));
  return axis === "epoch" ? `epoch ${x.toFixed(2)}` : `step ${count(Math.max(0, Math.round(x)))}`;
}

function timeTicks([from, to], most) {
  const gaps = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200];
  if (to - from < 4) return { ticksuffix: "s" };
  const gap =
    gaps.find((one) => (to - from) / one <= most) ?? 86400 * Math.ceil((to - from) / most / 86400);
  const tickvals = Array.from({ length: most + 1 }, (_, n) => (Math.ceil(from / gap) + n) * gap);
  return {
    tickvals,
    ticktext: tickvals.map((at) => (Math.abs(at) < 60 ? `${at}s` : formatDuration(at))),
  };
}

function axisStyle() {
  return { gridcolor: themeColor("grid"), zeroline: false, automargin: false, exponentformat: "e" };
}

function baseLayout(range, width) {
  const nticks = Math.min(9, Math.max(3, Math.floor(width / 60)));
  const ticks =
    currentAxis() === "time" ? timeTicks(range, nticks - 1) : { exponentformat: "SI", nticks };
  return {
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: {
      family: getComputedStyle(document.body).fontFamily,
      size: 11,
      color: themeColor("muted"),
    },
    showlegend: false,
    // On a touch screen a drag scrolls the page, unless the reader asks otherwise.
    dragmode: touchScreen.matches && !touchZoom ? false : "zoom",
    xaxis: { ...axisStyle(), ...ticks, tickangle: 0, type: "linear", range: [...range] },
  };
}

const resetZoom = () => changeView({ zoom: [], y: [] });

function uprightZoom(title) {
  if (view.zoom.length && !currentZoom()) return null;
  const parts = view.y
    .map((entry) => entry.split(":"))
    .find((all) => all.slice(2).join(":") === title);
  const range = parts?.slice(0, 2).map(Number);
  return range && range[0] < range[1] ? range : null;
}

function zoomed(title, event) {
  const rangeOf = (axis) => {
    const ends = [event[`${axis}.range[0]`], event[`${axis}.range[1]`]];
    return ends.every(Number.isFinite) && ends.map((end) => Number(end.toPrecision(9)));
  };
  const [x, y] = [rangeOf("xaxis"), rangeOf("yaxis")];
  if (!x && !y) return;
  const others = view.y.filter((entry) => entry.split(":").slice(2).join(":") !== title);
  changeView({
    x: currentAxis(),
    zoom: x || (currentZoom() ?? []),
    y: y ? [...others, `${y.join(":")}:${title}`] : view.y,
  });
}

/** A card with a plot. `figure(card)` gives its traces and layout, or a `message` to show. */
class ChartCard {
  constructor(title, figure) {
    this.title = title;
    this.figure = figure;
    this.turn = 0;
    this.plot = make("div.plot");
    this.message = make("p.message.muted", { hidden: "" });
    this.heading = make("div.bar", {}, make("h3", { title }, title));
    this.element = make(
      "div.chart.card",
      { "data-title": title },
      this.heading,
      this.plot,
      this.message,
    );
    // A finger leaves as soon as it has tapped.
    this.plot.onpointerleave = ({ pointerType }) => pointerType === "touch" || hideTooltip();
    this.sight = new IntersectionObserver(
      (entries) => {
        this.inSight = entries.at(-1).isIntersecting;
        if (this.stale) this.draw();
      },
      { rootMargin: "400px" },
    );
    this.size = new ResizeObserver(
      () => this.width && this.width !== this.plot.clientWidth && this.draw(),
    );
    this.sight.observe(this.element);
    this.size.observe(this.element);
  }

  async draw(evenOutOfSight = false) {
    const turn = ++this.turn;
    this.stale = !this.inSight && !evenOutOfSight;
    this.element.ariaBusy = true;
    if (this.stale) return;
    const [{ traces, layout, message }] = await Promise.all([this.figure(this), loadPlotly()]);
    if (turn !== this.turn) return;
    this.message.hidden = !message;
    fill(this.message, [message]);
    if (traces) {
      const isNew = !this.plot.on;
      this.width = this.plot.clientWidth;
      const config = {
        displayModeBar: false,
        doubleClick: false,
        showTips: false,
        showAxisDragHandles: false,
      };
      const drawn = Plotly.react(this.plot, traces, { ...layout, width: this.width }, config);
      if (isNew) {
        this.plot.on("plotly_relayout", (event) => zoomed(this.title, event));
        this.plot.on("plotly_doubleclick", resetZoom);
        this.plot.on("plotly_hover", (event) => this.onhover?.(event));
        this.plot.on("plotly_unhover", hideTooltip);
      }
      await drawn;
    }
    if (turn === this.turn) this.element.ariaBusy = isWaiting();
  }

  remove() {
    this.turn++;
    this.sight.disconnect();
    this.size.disconnect();
    if (this.plot.on) Plotly.purge(this.plot);
    this.element.remove();
  }
}

/** The cards in one grid. `show(titles)` keeps, adds and removes them, and draws them all. */
class CardGrid {
  constructor(element, makeCard) {
    this.element = element;
    this.makeCard = makeCard;
    this.cards = new Map();
    addEventListener("beforeprint", () =>
      this.cards.forEach((card) => card.stale && card.draw(true)),
    );
  }

  show(titles) {
    for (const [title, card] of this.cards) {
      if (titles.includes(title)) continue;
      card.remove();
      this.cards.delete(title);
    }
    titles.forEach((title, place) => {
      if (!this.cards.has(title)) this.cards.set(title, this.makeCard(title));
      const [{ element }, there] = [this.cards.get(title), this.element.children[place]];
      if (element !== there) this.element.insertBefore(element, there ?? null);
    });
    return Promise.all([...this.cards.values()].map((card) => card.draw()));
  }
}
