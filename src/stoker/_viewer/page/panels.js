// The parts below the charts: logged text, the time split, and each run's details.
"use strict";

function showPanel(id, children) {
  $(id).hidden = !children.length;
  fill($(id).lastElementChild, children);
}

function textCards(run) {
  return run.detail.texts.map(({ key, values }) =>
    make(
      "div.card",
      {},
      make("div.bar", {}, make("h3", {}, key), shown.length > 1 && runLabel(run)),
      make(
        "dl.scroller",
        {},
        values.map(([step, text]) => [
          make("dt", {}, `step ${count(step)}`),
          make("dd.logged", {}, text),
        ]),
      ),
    ),
  );
}

const EXTENSION_COLORS = ["run2", "run3", "run5", "run4"];

/** The extensions that cost the chosen runs most, so that each has one colour in every bar. */
function costlyExtensions() {
  const spent = shown.flatMap((run) => Object.entries(run.detail.time.extensions));
  return unique(spent.sort((a, b) => b[1] - a[1]).map(([name]) => name)).slice(
    0,
    EXTENSION_COLORS.length,
  );
}

/** The total, and `[label, seconds, colour]` for each part. */
function timeParts({ training, read_data: reading, initialization, extensions }) {
  const [spent, costly] = [Object.entries(extensions), costlyExtensions()];
  const sum = (entries) => entries.reduce((total, [, seconds]) => total + seconds, 0);
  const total = training + reading + initialization + sum(spent);
  const parts = [
    ["training", training, "run0"],
    ["reading data", reading, "run1"],
    ...costly.map((name, n) => [name, own(extensions, name) ?? 0, EXTENSION_COLORS[n]]),
    ["other extensions", sum(spent.filter(([name]) => !costly.includes(name))), "muted"],
    ["starting", initialization, "line"],
  ];
  return { total, parts: parts.filter(([, seconds]) => seconds > 0) };
}

function timeRow(run) {
  const { total, parts } = timeParts(run.detail.time);
  const share = (seconds) => `${Math.round((100 * seconds) / total)}%`;
  const piece = ([label, seconds, color]) =>
    make("i", {
      style: `flex:${(1000 * seconds) / total};color:var(--${color})`,
      title: `${label}: ${formatDuration(seconds)}`,
    });
  const key = ([label, seconds, color]) =>
    make(
      "span",
      {},
      make("i.dot", { style: `color:var(--${color})` }),
      `${label} `,
      make("b", {}, share(seconds)),
    );
  return (
    total > 0 &&
    make(
      "div.split",
      {},
      make("div", {}, runLabel(run), make("span.muted", {}, formatDuration(total))),
      make("div.pieces", {}, parts.map(piece)),
      make("div.keys", {}, parts.filter(([, seconds]) => seconds >= total / 200).map(key)),
    )
  );
}

function detailsCard(run) {
  const { checkpoints, starts, stop_reason: reason } = run.detail;
  const start = starts.at(-1);
  const kept = checkpoints.steps.map(
    (step) => count(step) + (step === checkpoints.best ? " (best)" : ""),
  );
  const facts = [
    ["done", `${plural(run.epoch, "epoch")}, ${plural(run.step, "step")}`],
    ["stopped", reason],
    ["checkpoints", kept.join(" · ")],
    ["resumed at", run.detail.resumes.map(count).join(" · ")],
    ...Object.entries(run.settings),
    ["started", start && new Date(starts[0].time * 1000).toLocaleString()],
    ["command", start?.command?.join(" ")],
    ["commit", start?.git_commit],
    [
      "versions",
      Object.entries(start?.versions ?? {})
        .map((pair) => pair.join(" "))
        .join(", "),
    ],
  ];
  const entries = facts
    .filter(([, value]) => value)
    .map(([name, value]) => [make("dt", {}, name), make("dd", {}, String(value))]);
  return make(
    "div.card",
    {},
    make("div.bar", {}, make("h3", {}, runLabel(run))),
    make("dl", {}, entries),
  );
}

function drawPanels() {
  showPanel("#texts", shown.flatMap(textCards));
  showPanel("#time", shown.map(timeRow).filter(Boolean));
  showPanel("#details", shown.map(detailsCard));
}
