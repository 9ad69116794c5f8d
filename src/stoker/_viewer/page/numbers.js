// Formatting, interpolating and smoothing. NaN and the infinities arrive as strings.
"use strict";

const count = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const isNumber = (value) => typeof value === "number";
const unique = (items) => [...new Set(items)];

function formatNumber(value) {
  if (!isNumber(value)) return value ?? "";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) return value.toExponential(2);
  return value.toFixed(size < 1e3 ? 4 : 1);
}

function formatDuration(seconds) {
  if (seconds == null) return "";
  if (seconds < 59.95) return `${seconds.toFixed(seconds < 9.995 ? 2 : 1)}s`;
  const whole = Math.round(seconds);
  const two = (number) => String(Math.floor(number)).padStart(2, "0");
  const hours = Math.floor(whole / 3600);
  const minutes = Math.floor(whole / 60) % 60;
  return hours ? `${hours}:${two(minutes)}:${two(whole % 60)}` : `${minutes}:${two(whole % 60)}`;
}

/** The first place in `items` whose `measure` is at least `value`. */
function firstAtLeast(items, value, measure) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (measure(items[middle]) < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Look `value` up in column `from` of rising pairs that start at 0; beyond them, the mean slope. */
function interpolate(pairs, from, value) {
  const place = Math.max(
    1,
    firstAtLeast(pairs, value, (pair) => pair[from]),
  );
  const [a, b] = place < pairs.length ? [pairs[place - 1], pairs[place]] : [pairs[0], pairs.at(-1)];
  const share = (value - a[from]) / (b[from] - a[from] || 1);
  return a[1 - from] + share * (b[1 - from] - a[1 - from]);
}

/** The points that stand far above or below all their neighbours. */
function spikes(points) {
  const values = points.map(([, value]) => value);
  const least = (Math.max(...values) - Math.min(...values)) / 5;
  return points.filter(([, value], n) => {
    const around = [...values.slice(Math.max(0, n - 12), n), ...values.slice(n + 1, n + 13)];
    const [low, high] = [Math.min(...around), Math.max(...around)];
    return n > 0 && Math.max(value - high, low - value) > Math.max(least, 1.5 * (high - low));
  });
}

/** `[low, high]` of the finite values, without the share `trim` of them at each end. */
function extent(points, trim = 0) {
  const values = Float64Array.from(points.map(([, value]) => value).filter(isNumber)).sort();
  const cut = Math.floor(trim * values.length);
  return values.length ? [values[cut], values.at(-1 - cut)] : [];
}

/** A two-sided exponential mean over about `reach` points each way, so that it does not lag. */
function smoothed(values, reach) {
  const keep = reach / (reach + 1);
  const sweep = (list) => {
    let [sum, weight] = [0, 0];
    return list.map((value) => [(sum = sum * keep + value), (weight = weight * keep + 1)]);
  };
  const [forward, backward] = [sweep(values), sweep([...values].reverse()).reverse()];
  return values.map(
    (value, n) => (forward[n][0] + backward[n][0] - value) / (forward[n][1] + backward[n][1] - 1),
  );
}
