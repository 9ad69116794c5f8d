// Formatting, interpolating and smoothing. NaN and the infinities arrive as strings.
"use strict";

const count = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const isNumber = (value) => typeof value === "number";
const unique = (items) => [...new Set(items)];
const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : undefined);

const collator = new Intl.Collator("en");
const NUMBER_IN_TEXT = /(\d+(?:\.\d+)?(?:e-\d+)?)/;

/** The order of names, in which a number goes by its size: lr0.0003, lr1e-3, lr0.003. */
function byText(one, other) {
  const [a, b] = [one, other].map((text) => String(text).split(NUMBER_IN_TEXT));
  const order = (part, n) => (n % 2 && b[n] ? part - b[n] : collator.compare(part, b[n] ?? ""));
  return a.map(order).find(Boolean) ?? collator.compare(one, other);
}

/** A number in as few characters as it takes, for a tick or a label. */
function shortNumber(value, digits = 10) {
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size && (size < 1e-4 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

/** A sampler's 0.0012345678901234 is too long for a legend. */
const shortSetting = (text) =>
  /^-?\d+\.\d{9,}/.test(text) && Number(text) ? shortNumber(Number(text), 5) : text;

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

/**
 * An exponential mean over about `reach` points back, so that nothing shows before it happens.
 * What is not finite stays a gap, and after more than one such point the mean starts anew.
 */
function smoothed(points, reach) {
  const keep = reach / (reach + 1);
  let [sum, weight] = [0, 0];
  return points.map(([step, value], n) => {
    if (isNumber(value)) return [step, (sum = sum * keep + value) / (weight = weight * keep + 1)];
    if (!isNumber(points[n - 1]?.[1])) [sum, weight] = [0, 0];
    return [step, value];
  });
}
