// What the pointer is over in a chart of curves: the tooltip, and the line to bring out.
"use strict";

const TOOLTIP_ROWS = 10;
const NEAR_PIXELS = 14;

/** `{value, text, aside}` of a run's line near `x`, or nothing if the run ends before. */
function runReading({ run, points, path, isAbandoned }, x, perPixel) {
  if (isAbandoned && (x < path[0][0] - perPixel || x > path.at(-1)[0] + perPixel)) return null;
  if (!points.length || x > toX(run, run.step) + 7 * perPixel) return null;
  // Of the points under the pointer the highest is named, so that a spike is easy to hit.
  const distance = ([step]) => Math.max(Math.abs(toX(run, step) - x), 2 * perPixel);
  const [step, value] = points.reduce((a, b) =>
    (distance(b) - distance(a) || a[1] - b[1]) < 0 ? b : a,
  );
  return {
    value,
    text: formatNumber(value),
    aside: `${isAbandoned ? "rolled back, " : ""}${count(step)}`,
  };
}

function bandReading({ item, band, isSmoothed }, x, perPixel) {
  if (!band.length || x > band.at(-1).x + 7 * perPixel) return null;
  const point = band.reduce((a, b) => (Math.abs(b.x - x) < Math.abs(a.x - x) ? b : a));
  const [mean, std, low, high] = ["mean", "std", "low", "high"].map((n) => formatNumber(point[n]));
  const width = view.band === "std" ? `± ${std}` : `(${low} to ${high})`;
  const size = plural(item.runs.length, "run");
  return {
    value: point.mean,
    text: point.n ? mean : "NaN or inf",
    width: point.n > 1 && width,
    aside: `${point.n < item.runs.length ? `${point.n} of ` : ""}${size}`,
    place: `${describeX(point.x)}${isSmoothed ? ", smoothed" : ""}`,
  };
}

function curveTooltip(card, pointer) {
  if (!card.series || (pointer.buttons && pointer.pointerType === "mouse")) return hideTooltip();
  const box = card.plot.getBoundingClientRect();
  const [from, to] = card.range;
  const perPixel = (to - from) / (box.width - MARGIN.l - MARGIN.r);
  const x = from + (pointer.clientX - box.left - MARGIN.l) * perPixel;
  if (x < from || x > to) {
    highlight();
    return hideTooltip();
  }
  card.plot.style.setProperty("--cursor", `${pointer.clientX - box.left}px`);

  const { type, range } = card.scale;
  const pixelsFrom = (value) => {
    const share = ((type === "log" ? Math.log10(value) : value) - range[0]) / (range[1] - range[0]);
    const y = box.bottom - MARGIN.b - share * PLOT_SHARE * (box.height - MARGIN.t - MARGIN.b);
    return Number.isNaN(y) ? 1e9 : Math.abs(y - pointer.clientY);
  };
  const all = card.series.flatMap((line) => {
    const reading = (line.band ? bandReading : runReading)(line, x, perPixel);
    if (!reading) return [];
    const away = pixelsFrom(valueAt(line.path, x) ?? reading.value);
    return { line, ...reading, away: away + (line.inBackground ? NEAR_PIXELS / 2 : 0) };
  });
  all.sort((a, b) => a.away - b.away);
  const pointedAt = all[0]?.away < NEAR_PIXELS ? all[0] : null;
  highlight(pointedAt?.line.item.color);

  // Of many lines, it lists those of the nearest one's source that are closest to the pointer.
  const sameSource = all.filter(({ line }) => line.source === all[0].line.source);
  const candidates = all.length > TOOLTIP_ROWS ? sameSource : all;
  const sources = unique(card.series.map((line) => line.source));
  const place = ({ line }) => sources.indexOf(line.source);
  const size = ({ value }) => (isNumber(value) ? value : Number.MAX_VALUE);
  const listed = candidates
    .slice(0, TOOLTIP_ROWS)
    .sort((a, b) => place(a) - place(b) || size(b) - size(a));

  const row = (kind, color, name, label, { text, width, aside }) =>
    make(
      kind,
      {},
      make(
        "td",
        {},
        make("i.dot", { style: `color:var(--${color})` }),
        !isAlone() && [clipName(name), label && " · "].flat(),
        label,
      ),
      make("td.number", {}, make("b", {}, text), width && ` ${width}`),
      make("td.number.muted", {}, aside),
    );
  const marks = card.marks
    .filter((mark) => Math.abs(mark.x - x) <= 7 * perPixel)
    .filter(
      (mark, n, near) =>
        n === near.findIndex((one) => one.run === mark.run && one.label === mark.label),
    )
    .slice(-4)
    .map(({ color, run, label, step }) =>
      row("tr", color, run.name, label, { aside: step != null && count(step) }),
    );
  // What all rows of a crowd have in common stands once, in the heading.
  const shared = (value) => unique(listed.map(value)).length === 1 && value(listed[0]);
  const sharedPlace = shared((one) => one.place);
  const sharedSource = listed.length > 2 && shared(({ line }) => line.source || line.key);
  const readings = listed.map((one) => {
    const { item, source: name, key } = one.line;
    const kind = one === pointedAt && all.length > 1 ? "tr.pointed" : "tr";
    const aside = [one.aside, !sharedPlace && one.place].filter(Boolean).join(", ");
    const label = !sharedSource && (name || key);
    return row(kind, lookOf(item, name).color, item.name, label, { ...one, aside });
  });
  const rest = candidates.length - listed.length;
  showTooltip(pointer, [
    make("b", {}, sharedPlace || describeX(x), sharedSource && ` · ${sharedSource}`),
    make("table", {}, marks, readings),
    make("div.muted", {}, rest > 0 && `and ${rest} more, further from the pointer`),
  ]);
}
