// The y axis of a chart of curves.
"use strict";

/** The lowest and the highest of `values` that the scale can show. */
function bounds(values, isLog) {
  const fit = values.filter((value) => isNumber(value) && (!isLog || value > 0));
  return [
    fit.reduce((a, b) => Math.min(a, b), Infinity),
    fit.reduce((a, b) => Math.max(a, b), -Infinity),
  ];
}

const valuesOf = (one) =>
  one.hasBand
    ? one.band.flatMap((x) => (x.n ? [x.low, x.high] : []))
    : one.points.map(([, y]) => y);

/**
 * A y range that leaves out the few batches that would flatten every other line, or null.
 * Those batches are marked at the top instead. A zoomed or logarithmic chart shows everything.
 */
function usefulRange(series, low, top) {
  if (view.log || currentZoom() || !series.some((one) => one.inBackground)) return null;
  const ends = series.map((one) =>
    one.inBackground ? extent(one.points, 0.01) : bounds(valuesOf(one)),
  );
  const high = Math.max(...ends.map(([, end]) => end ?? -Infinity));
  const span = high - low;
  return span > 0 && top > high + 2 * span ? [low - 0.05 * span, high + 0.15 * span] : null;
}

/** Without the runs or groups whose loss went far above most others'. They are marked at the top. */
function withoutDiverged(title, series) {
  const highs = new Map();
  for (const one of series) {
    const [, high = -Infinity] = one.inBackground ? extent(one.points, 0.01) : bounds(valuesOf(one));
    highs.set(one.item, Math.max(high, highs.get(one.item) ?? -Infinity));
  }
  const sorted = Float64Array.from(highs.values()).filter(Number.isFinite).sort();
  const usual = sorted[sorted.length >> 1];
  const applies = /^loss(\/|$)/.test(title) && !view.log && !currentZoom() && usual > 0;
  return applies ? series.filter(({ item }) => highs.get(item) <= 50 * usual) : series;
}

const ticksAt = (values) => ({
  tickvals: values,
  ticktext: values.map((value) => shortNumber(value)),
});

/** Ticks for a range of exponents. Plotly's own would overlap. */
function logTicks([from, to]) {
  const span = to - from;
  if (span < 0.7) {
    const least = (10 ** to - 10 ** from) / 7;
    const unit = 10 ** Math.floor(Math.log10(least));
    const gap = [1, 2, 5, 10].find((times) => times * unit >= least) * unit;
    return ticksAt(Array.from({ length: 8 }, (_, n) => (Math.ceil(10 ** from / gap) + n) * gap));
  }
  const digits = span < 1.3 ? [1, 2, 3, 5, 7] : span < 2.5 ? [1, 2, 5] : span < 4 ? [1, 3] : [1];
  const every = Math.ceil(span / 7);
  const powers = Array.from({ length: 9 }, (_, n) => (Math.floor(from / every) + n) * every);
  return ticksAt(powers.flatMap((power) => digits.map((digit) => Number(`${digit}e${power}`))));
}

/** The `type`, `range` and ticks for `series`. What else is drawn has no say in them. */
function uprightScale(title, everything) {
  const series = withoutDiverged(title, everything);
  const values = series.flatMap(valuesOf);
  const isLog = view.log && values.some((value) => isNumber(value) && value > 0);
  const type = isLog ? "log" : "linear";
  const [low, high] = bounds(values, isLog);
  const [from, to] = isLog ? [Math.log10(low), Math.log10(high)] : [low, high];
  let range = uprightZoom(title) ?? usefulRange(series, low, high);
  if (!range && low > high) return { type, range: [0, 1], tickvals: [] };
  if (!range && high - low <= 1e-9 * Math.abs(high)) {
    const reach = isLog ? 1 : Math.abs(high) || 1;
    return { type, range: [from - reach, to + reach], ...ticksAt([Number(high.toPrecision(4))]) };
  }
  range ??= [from - 0.05 * (to - from), to + 0.05 * (to - from)];
  return { type, range, ...(isLog && logTicks(range)) };
}
