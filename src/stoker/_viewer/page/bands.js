// A group's curve: the mean of its runs, in a band.
"use strict";

const BAND_POINTS = 600;

/** The value on the line through `points` at `x`: undefined beyond its ends, NaN at a gap. */
function valueAt(points, x) {
  const place = firstAtLeast(points, x, ([at]) => at);
  const [before, after] = [points[place - 1], points[place]];
  if (after?.[0] === x) return isNumber(after[1]) ? after[1] : NaN;
  if (!before || !after) return undefined;
  if (!isNumber(before[1]) || !isNumber(after[1])) return NaN;
  return before[1] + ((after[1] - before[1]) * (x - before[0])) / (after[0] - before[0]);
}

/** Where to take the mean: wherever a run has a value, but no finer than all were sampled. */
function bandPlaces(samples) {
  const width = Math.max(...samples.map((one) => one.width));
  const bucket = (point) => point && Math.floor(point[0] / width);
  const places = samples.flatMap(({ run, points }) =>
    points
      .filter((point, n) => bucket(point) !== bucket(points[n - 1]) || n === points.length - 1)
      .map(([step]) => toX(run, step)),
  );
  const xs = unique(places).sort((a, b) => a - b);
  const every = Math.ceil(xs.length / BAND_POINTS);
  return xs.filter((_, n) => n % every === 0 || n === xs.length - 1);
}

/** One line of a chart for a group. `samples` are its runs' points of that key. */
function bandSeries(group, samples) {
  const { key, source: from } = samples[0];
  const isSmoothed = isNoisy(key) && samples.some(({ points }) => points.length > DENSE);
  const longest = Math.max(...samples.map(({ points }) => points.length));
  const width = Math.max(...samples.map((one) => one.width));
  const paths = samples.map((one) => {
    // A run that was sampled more finely is smoothed over as many steps as the others.
    const reach = (smoothingReach(longest) * width) / one.width;
    const points = isSmoothed ? smoothed(one.points, reach) : one.points;
    return points.map(([step, value]) => [toX(one.run, step), value]);
  });
  const band = bandPlaces(samples).map((x) => {
    const values = paths.map((path) => valueAt(path, x)).filter((value) => !Number.isNaN(value));
    const { n, mean, std = 0, min, max } = spread(values);
    const [low, high] = view.band === "std" ? [mean - std, mean + std] : [min, max];
    // A log scale has no place for an edge below zero.
    return { x, n, mean, std, low: view.log && low <= 0 ? min : low, high };
  });
  const path = band.map(({ x, mean }) => [x, mean ?? null]);
  return { item: group, key, source: from, samples, isSmoothed, band, points: path, path };
}

function bandTraces({ item, key, source: from, band, inBackground, hasBand }) {
  const color = themeColor(item.color);
  const { dash } = lookOf(item, from);
  const name = plotlyText(`${item.name} ${key}`);
  const isWhole = (point) => point?.n === item.runs.length;
  const line = (keeps, style) => ({
    type: "scatter",
    mode: "lines",
    name,
    x: band.map(({ x }) => x),
    y: band.map((point, n) => (point.n && keeps(point, n) ? point.mean : null)),
    ...style,
  });
  const [opacity, width] = inBackground ? [faintness(), 1] : hasBand ? [1, 2] : [0.7, 1.3];
  // A dot shows a point that has no neighbour to be joined to.
  const isLonely = (n) => !band[n - 1]?.n && !band[n + 1]?.n;
  const traces = [line(isWhole, { line: { color, width, dash, simplify: false }, opacity })];
  if (!band.every(isWhole)) {
    const isPartial = (_, n) => [band[n - 1], band[n], band[n + 1]].some((x) => x && !isWhole(x));
    const style = { color, width: Math.min(width, 1), dash, simplify: false };
    traces.push(line(isPartial, { meta: "fewer runs", line: style, opacity: 0.7 * opacity }));
  }
  if (band.some((point, n) => point.n && isLonely(n))) {
    const [array, arrayminus] = ["high", "low"].map((edge) =>
      band.map((point) => Math.abs(point[edge] - point.mean)),
    );
    const bars = { array, arrayminus, symmetric: false, color, thickness: 1, visible: hasBand };
    const style = { meta: "dots", mode: "markers", marker: { color, size: 6 }, error_y: bars };
    traces.push(line((_, n) => isLonely(n), style));
  }
  if (!hasBand) return traces;

  // Each stretch with two runs or more is an outline of its own: out along the top, and back.
  const stretches = [[]];
  for (const point of band) point.n > 1 ? stretches.at(-1).push(point) : stretches.push([]);
  const outline = stretches
    .filter((some) => some.length > 1)
    .flatMap((some) => [
      ...some.map(({ x, high }) => [x, high]),
      ...some.map(({ x, low }) => [x, low]).reverse(),
      [null, null],
    ]);
  const shade = {
    type: "scatter",
    meta: "band",
    name,
    mode: "none",
    x: outline.map(([x]) => x),
    y: outline.map(([, y]) => y),
    fill: "toself",
    fillcolor: color,
    opacity: 0.18,
  };
  return [shade, ...traces];
}

/** The groups' lines from their runs' `samples`. Only the foremost source of each has a band. */
function groupSeries(samples) {
  return drawnItems().flatMap((group) => {
    const members = samples.filter((one) => group.runs.includes(one.run) && one.points.length);
    const lines = unique(members.map(({ key }) => key)).map((key) =>
      bandSeries(
        group,
        members.filter((one) => one.key === key),
      ),
    );
    const rank = (line) => ["train", "batch"].indexOf(line.source);
    const foremost = Math.min(...lines.map(rank));
    return lines.map((line) => ({ ...line, hasBand: rank(line) === foremost }));
  });
}
