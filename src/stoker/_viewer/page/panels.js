// The parts below the charts: logged text, the time split, and each run's details.
"use strict";

const RUNS_IN_PANELS = 6;
let allPanels = false;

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

const breakable = (name) => name.split(/(?<=[._])/).flatMap((part) => [part, make("wbr")]);

function detailsCard(run) {
  const { checkpoints, starts, abandoned, stop_reason: reason } = run.detail;
  const start = starts.at(-1);
  const kept = checkpoints.steps.map(
    (step) => count(step) + (step === checkpoints.best ? " (best)" : ""),
  );
  const facts = [
    ["tags", run.tags?.length && tagChips([run])],
    ["note", run.note && make("span.logged", {}, run.note)],
    ["forked from", originLink(run)],
    ["done", `${plural(run.epoch, "epoch")}, ${plural(run.step, "step")}`],
    ["stopped", reason],
    ["checkpoints", kept.join(" · ")],
    ["resumed at", run.detail.resumes.map(count).join(" · ")],
    [
      "rolled back",
      abandoned?.map((one) => `${count(one.first)} to ${count(one.last)}`).join(" · "),
    ],
    ...Object.entries(run.settings),
    ["started", start && new Date(starts[0].time * 1000).toLocaleString()],
    ["command", start?.command?.join(" ")],
    ["commit", start?.git_commit],
    ["uncommitted", start?.git_changes?.files.join(", ")],
    [
      "versions",
      Object.entries(start?.versions ?? {})
        .map((pair) => pair.join(" "))
        .join(", "),
    ],
  ];
  const entries = facts
    .filter(([, value]) => value)
    .map(([name, value]) => [make("dt", {}, breakable(name)), make("dd", {}, value)]);
  return make(
    "div.card",
    {},
    make("div.bar", {}, make("h3", {}, runLabel(run))),
    make("dl", {}, entries),
  );
}

function drawPanels() {
  const limit = allPanels ? Infinity : RUNS_IN_PANELS;
  const first = (test) => firstRuns(shown.filter((run) => test(run.detail)), limit);
  showPanel("#texts", first((run) => run.texts.length).flatMap(textCards));
  showPanel("#time", firstRuns(shown, limit).map(timeRow).filter(Boolean));
  showPanel("#profile", first((run) => run.profiler).map(profileCard));
  showPanel("#details", firstRuns(shown, limit).map(detailsCard));
  $("#all-panels").hidden = shown.length <= RUNS_IN_PANELS;
  $("#all-panels").textContent = allPanels
    ? "Show fewer runs"
    : `These are ${limit} of the runs. Show all ${count(shown.length)}`;
}

$("#all-panels").onclick = () => {
  allPanels = !allPanels;
  render();
};
