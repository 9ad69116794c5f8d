// Groups of runs that share some settings, and the control that chooses those.
"use strict";

const BANDS = { std: "mean ± 1 std", range: "mean, min to max" };

/** The settings in force, the `groups` of all listed runs, and each run's group by its name. */
let grouping = { settings: [], groups: [], byRun: new Map() };

const colorOrders = Object.create(null); // A group keeps its colour when others come or go.

const isGrouped = () => grouping.settings.length > 0;

/** A setting as text, in which 0.0 is 0; undefined for a run that lacks it. */
const settingOf = (run, name) => own(run.settings, name)?.replace(/^(-?\d+)\.0$/, "$1");

/** Numbers by size, then texts, then what is missing. */
function byValue(a, b) {
  const kind = (value) => (value == null ? 2 : Number(Number.isNaN(asNumber(value))));
  return kind(a) - kind(b) || asNumber(a) - asNumber(b) || byText(a ?? "", b ?? "");
}

/** The settings on which `runs` differ: the user's own first, and none that only repeats one. */
function differingAmong(runs) {
  const valuesOf = (name) => runs.map((run) => settingOf(run, name));
  const readable = runs.filter((run) => run.state !== "damaged");
  const repeats = (name) => {
    const plain = name.slice(name.indexOf(".") + 1);
    return plain !== name && JSON.stringify(valuesOf(name)) === JSON.stringify(valuesOf(plain));
  };
  return listing.differing
    .filter((name) => unique(readable.map((run) => settingOf(run, name))).length > 1)
    .filter((name) => !repeats(name))
    .sort((a, b) => a.includes(".") - b.includes("."));
}

function regroup() {
  const settings = unique(view.group).filter((name) =>
    listing.runs.some((run) => Object.hasOwn(run.settings, name)),
  );
  const found = new Map();
  for (const run of settings.length ? listing.runs : []) {
    const values = settings.map((name) => settingOf(run, name));
    const id = JSON.stringify(values);
    const parts = settings.map((name, n) =>
      values[n] === undefined ? `no ${name}` : `${name}=${shortSetting(values[n])}`,
    );
    if (!found.has(id)) found.set(id, { id, values, name: parts.join(", "), runs: [] });
    found.get(id).runs.push(run);
  }
  const groups = [...found.values()].sort(
    (a, b) => a.values.map((value, n) => byValue(value, b.values[n])).find(Boolean) ?? 0,
  );
  // The groups of runs that are not drawn come last, so that they use up no distinct colour.
  const isDrawn = (group) => !view.run || group.runs.some(isChosen);
  const order = (colorOrders[settings] ??= [...groups]
    .sort((a, b) => isDrawn(b) - isDrawn(a))
    .map(({ id }) => id));
  groups.forEach((group, place) => {
    if (!order.includes(group.id)) order.push(group.id);
    Object.assign(group, { place, color: `run${order.indexOf(group.id)}` });
  });
  const byRun = new Map(groups.flatMap((group) => group.runs.map((run) => [run.name, group])));
  grouping = { settings, groups, byRun };
}

/** The groups that `runs` fall into, each with only those of its runs. */
function groupsOf(runs) {
  const members = new Map(grouping.groups.map((group) => [group, []]));
  for (const run of runs) members.get(grouping.byRun.get(run.name))?.push(run);
  return [...members].flatMap(([group, some]) => (some.length ? { ...group, runs: some } : []));
}

/** What has a colour of its own on the charts: groups, or else runs. */
const drawnItems = () => (isGrouped() ? groupsOf(shown) : shown);

/** Where there is room for only `most` runs, each group gets one before any gets a second. */
function firstRuns(runs, most) {
  if (!isGrouped()) return runs.slice(0, most);
  const turns = groupsOf(runs).flatMap((group) => group.runs.map((run, turn) => ({ run, turn })));
  const kept = new Set([...turns].sort((a, b) => a.turn - b.turn).slice(0, most));
  return turns.filter((one) => kept.has(one)).map(({ run }) => run);
}

/** Of the finite numbers among `values`. `std` is the sample's, which takes two. */
function spread(values) {
  const finite = values.filter(isNumber);
  const [n, min, max] = [finite.length, Math.min(...finite), Math.max(...finite)];
  if (!n) return { n };
  const mean = min === max ? min : finite.reduce((sum, value) => sum + value) / n;
  const squares = finite.reduce((sum, value) => sum + (value - mean) ** 2, 0);
  return { n, mean, min, max, std: n > 1 ? Math.sqrt(squares / (n - 1)) : undefined };
}

function drawGroupControl() {
  const differing = differingAmong(listedRuns);
  const offered = differing.filter((name) => !grouping.settings.includes(name));
  const seeds = differing.filter((name) => /seed/i.test(name));
  // A setting that follows from those before it, as the number of parameters does, adds nothing.
  const groupCount = (names) =>
    unique(listedRuns.map((run) => JSON.stringify(names.map((name) => settingOf(run, name)))))
      .length;
  const others = [];
  for (const name of seeds.length ? differing : []) {
    if (!seeds.includes(name) && groupCount([...others, name]) > groupCount(others))
      others.push(name);
  }
  const choices = offered.map((name) => [name, [...grouping.settings, name]]);
  if (others.length > 1 && others.join() !== grouping.settings.join())
    choices.unshift([`all but ${seeds.join(", ")}`, others]);
  const select = $("#group-by");
  fill(select, [
    make("option", { value: "", hidden: "" }, isGrouped() ? "and…" : "Group by…"),
    ...choices.map(([label]) => make("option", {}, label)),
  ]);
  select.value = "";
  select.hidden = !offered.length;
  select.onchange = () => {
    const [, group] = choices[select.selectedIndex - 1];
    changeView({ group, y: [], run: isGrouped() ? view.run : withRuns(listedRuns, []) });
  };
  const chip = (name) => {
    const onclick = () => changeView({ group: toggled(grouping.settings, name), y: [] });
    const label = `Stop grouping by ${name}`;
    return make("button.chip", { onclick, title: label, "aria-label": label }, name);
  };
  fill($("#grouped-by"), [
    isGrouped() && make("span.muted", {}, "Grouped by"),
    ...grouping.settings.map(chip),
  ]);
  $("#band").hidden = !isGrouped();
  $("#band").value = view.band;
}

fill(
  $("#band"),
  Object.entries(BANDS).map(([value, label]) => make("option", { value }, label)),
);
$("#band").onchange = (event) => changeView({ band: event.target.value });
