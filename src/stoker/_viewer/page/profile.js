// What the Profiler extension found: the parts of a step, and its slowest modules and operators.
"use strict";

const PROFILE_ROWS = 10;
const PART_COLORS = {
  data: "run1",
  forward: "run0",
  backward: "run3",
  update: "run2",
  "compiled step": "run5",
  compiling: "run7",
};

const milliseconds = (seconds) =>
  (1000 * seconds).toLocaleString("en-US", { minimumFractionDigits: 3, maximumFractionDigits: 3 });

/** `columns` are `[heading, text(row)]`, and `pieces(row)` is its bar as `[seconds, colour]`. */
function profileTable(kind, all, columns, pieces) {
  const rows = all.slice(0, PROFILE_ROWS);
  const longest = Math.max(...rows.map((row) => pieces(row).reduce((sum, [x]) => sum + x, 0)));
  const piece = ([seconds, color]) =>
    make("i", { style: `width:${(100 * seconds) / longest}%;color:var(--${color})` });
  const line = (row) =>
    make(
      "tr",
      {},
      make("td", {}, row.name),
      make("td.meter", {}, make("div.pieces", {}, pieces(row).map(piece))),
      columns.map(([, text]) => make("td.number", {}, text(row))),
    );
  const headings = columns.map(([heading]) => make("th.number", {}, heading));
  const top = make("tr", {}, make("th", {}, kind), make("th.meter"), headings);
  return rows.length > 0 && make("div", {}, make("table", {}, top, rows.map(line)));
}

function profileCard(run) {
  const {
    first_step: first,
    steps,
    device,
    parts,
    modules,
    operators,
    trace,
  } = run.detail.profiler;
  const heading = (text) =>
    make("div.bar", {}, make("h3", {}, runLabel(run)), make("span.muted", {}, text));
  if (!steps)
    return make("div.card", {}, heading(`None yet. Its steps begin at step ${count(first)}.`));

  const time = (label, field) => [label, (row) => milliseconds(row[field])];
  const isCuda = device.startsWith("cuda");
  const times = isCuda
    ? [time("host", "seconds"), time("GPU", "device_seconds")]
    : [time("time", "seconds")];
  const passes = [time("forward", "forward_seconds"), time("backward", "backward_seconds")];
  const total = parts.reduce((sum, part) => sum + part.seconds, 0);
  const share = ["share", (part) => `${Math.round((100 * part.seconds) / total)}%`];
  const calls = ["calls", (row) => shortNumber(row.calls)];
  const span =
    steps > 1 ? `Steps ${count(first)} to ${count(first + steps - 1)}` : `Step ${count(first)}`;
  return make(
    "div.card",
    {},
    heading(`${span} on ${device}, in milliseconds a step`),
    make(
      "div.tables",
      {},
      profileTable("part", parts, [...times, share], (part) => [
        [part.seconds, own(PART_COLORS, part.name) ?? "muted"],
      ]),
      profileTable("module", modules, [...times, ...passes], (row) => [
        [row.forward_seconds, PART_COLORS.forward],
        [row.backward_seconds, PART_COLORS.backward],
      ]),
      profileTable("operator", operators, [...times, calls], (row) => [
        [row.device_seconds ?? row.seconds, "muted"],
      ]),
    ),
    trace &&
      make("p.muted", {}, "Perfetto opens ", make("code", {}, trace), " in the run's folder."),
  );
}
