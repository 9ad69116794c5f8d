// The table of runs: its columns, sorting and choosing.
"use strict";

const SEVERITIES = ["error", "warning", "note"];
const openGroups = new Set();
let rowLimit = 100;
let listedRuns = []; // those that pass the filter

/** `view.run` with `runs` added. Each takes a free place, so that the others keep their colours. */
function withRuns(runs, places = view.run) {
  const names = [...places];
  for (const { name } of runs.filter((run) => !places.includes(run.name)))
    names[names.includes("") ? names.indexOf("") : names.length] = name;
  return names.length ? names : [""];
}

const withoutRuns = (runs) =>
  view.run.map((name) => (runs.some((run) => run.name === name) ? "" : name));

const isChosen = (run) => view.run.includes(run.name);

const toggleRuns = (runs) =>
  changeView({ run: runs.every(isChosen) ? withoutRuns(runs) : withRuns(runs) });

const showAlone = (runs) => changeView({ run: runs.map((run) => run.name), y: [] });

/**
 * Each column has an `id`, `value(run)` to sort and filter by, and `cell(run)` to show. For a
 * group it has `values(runs)` and `cells(runs)`. A score with a `mode` has a winner.
 */
function tableColumns() {
  const column = (id, kind, value, cell, more = {}) => ({
    id,
    over: "",
    label: id,
    kind,
    value,
    cell,
    values: (runs) => spread(runs.map(value)).mean,
    cells: () => "",
    ...more,
  });
  const setting = (name) => {
    const value = (run) => settingOf(run, name);
    const clip = clipper(() => listing.runs.map((run) => own(run.settings, name) ?? ""));
    const cell = (run) => {
      const text = own(run.settings, name);
      return make("span.clipped", { title: text }, text === undefined ? "–" : clip(text));
    };
    const distinct = (runs) => unique(runs.map(value));
    const cut = name.lastIndexOf(".");
    return column(name, "setting", value, cell, {
      over: name.slice(0, Math.max(0, cut)),
      label: name.slice(cut + 1),
      values: (runs) => (distinct(runs).length > 1 ? undefined : value(runs[0])),
      cells: (runs) =>
        distinct(runs).length > 1
          ? make("span.muted", {}, `${distinct(runs).length} values`)
          : cell(runs[0]),
    });
  };
  const score = (key) => {
    const [set, ...rest] = key.replace("/metric/", "/").split("/");
    const label = rest.join("/") || set;
    const mode = listing.runs.map((run) => own(run.scores, key)?.mode).find(Boolean);
    const isLowerBetter = mode === "min";
    const field = (id, over, name, mode) => {
      const value = (run) => own(run.scores, key)?.[name] ?? undefined;
      const cells = (runs) => spreadCell(runs.map(value));
      const more = { over, label, mode, cells, isScore: true, isLowerBetter };
      return column(id, "number", value, (run) => formatNumber(value(run)), more);
    };
    const last = field(key, rest.length ? set : "", "last");
    const each = listing.runs.flatMap((run) => own(run.scores, key) ?? []);
    // A value that was added after the run has no history, and so no best of its own.
    if (each.every((one) => "late_step" in one && one.last === one.best))
      return [{ ...last, mode }];
    return set === "train" || !mode ? [last] : [last, field(`best:${key}`, "best", "best", mode)];
  };
  const amount = (id, field, format) => {
    const value = (run) => run[field];
    const cells = (runs) => {
      const { n, min, max } = spread(runs.map(value));
      return n > 0 && unique([min, max].map(format)).join(" – ");
    };
    return column(id, "number", value, (run) => value(run) != null && format(value(run)), {
      cells,
    });
  };
  // These have a column only if some run has a value.
  const optional = (id, value, cell, more) =>
    listing.runs.some(value) ? [column(id, "text", value, cell, more)] : [];
  const gravity = (run) => SEVERITIES.reduce((sum, one) => sum * 1000 + run.finding_counts[one], 0);
  return [
    column("name", "name", (run) => run.name, nameCell, { label: "run" }),
    column("state", "text", (run) => run.state, stateCell, {
      values: (runs) => unique(runs.map((run) => run.state)).join(),
      cells: statesCell,
    }),
    column("findings", "text", gravity, (run) => findingsCell([run]), { cells: findingsCell }),
    ...optional(
      "tags",
      (run) => run.tags?.join(" ") || undefined,
      (run) => tagChips([run]),
      { cells: tagChips },
    ),
    ...listing.scores.flatMap(score),
    ...listing.differing.map(setting),
    amount("step", "step", count),
    amount("time", "seconds", formatDuration),
    ...optional("origin", (run) => run.origin?.run, originLink, { label: "forked from" }),
    ...optional(
      "note",
      (run) => run.note || undefined,
      (run) => make("span.clipped", { title: run.note }, run.note?.replace(/\s+/g, " ")),
    ),
  ];
}

function tick(label, runs, color, onclick) {
  const checked = runs.some(isChosen) && (runs.every(isChosen) || "mixed");
  return make("button.tick", {
    role: "checkbox",
    "aria-checked": checked,
    "aria-label": label,
    "data-focus": label,
    style: `color:var(--${checked ? color : "muted"})`,
    onclick,
  });
}

const named = (name) => listing.runs.filter((run) => run.name === name);

function nameCell(run) {
  const { name } = run;
  const alone = { title: name, "data-focus": name, onclick: () => showAlone([run]) };
  return [
    tick(`Overlay ${name}`, [run], colorOf(name), () => toggleRuns([run])),
    make("button.plain.clipped", alone, clipName(name)),
  ];
}

function groupCell({ id, name, color, runs }) {
  // The handlers look the runs up when clicked, as these elements may outlive this listing.
  const members = () => groupsOf(listedRuns).find((group) => group.id === id).runs;
  const onclick = () => {
    if (!openGroups.delete(id)) openGroups.add(id);
    render();
  };
  const attributes = {
    title: name,
    "data-focus": id,
    "aria-expanded": openGroups.has(id),
    onclick,
  };
  return [
    tick(`Overlay ${name}`, runs, color, () => toggleRuns(members())),
    make("button.plain.clipped", attributes, clipName(name)),
    make("span.size.muted", {}, plural(runs.length, "run")),
  ];
}

function spreadCell(values) {
  if (values.every((value) => value === undefined)) return "";
  const { n, mean, std } = spread(values);
  const left = { title: "The other runs have no finite value" };
  return [
    n < values.length && make("small.partial", left, `${n} of ${values.length}`),
    formatNumber(mean),
    n > 1 && make("span.muted", {}, ` ± ${formatNumber(std)}`),
  ];
}

function stateCell(run) {
  const partly = run.progress != null && run.state !== "finished";
  const share = partly && make("span.muted", {}, ` ${Math.floor(run.progress * 100)}%`);
  return [make("span.state", { "data-state": run.state, title: run.error }, run.state), share];
}

function statesCell(runs) {
  const states = unique(runs.map((run) => run.state));
  return states.map((state) => {
    const some = states.length > 1 && `${runs.filter((run) => run.state === state).length} `;
    return make("span.state", { "data-state": state }, some, state);
  });
}

function findingsCell(runs) {
  return SEVERITIES.map((severity) => {
    const total = runs.reduce((sum, run) => sum + run.finding_counts[severity], 0);
    return total > 0 && make(`span.badge.${severity}`, {}, plural(total, severity));
  });
}

function tagChips(runs) {
  return unique(runs.flatMap((run) => run.tags ?? [])).map((tag) => {
    const onclick = () => changeView({ filter: `tag:${/\s/.test(tag) ? `"${tag}"` : tag}` });
    const attributes = { onclick, title: `List the runs tagged ${tag}` };
    return make(
      "button.tag.clipped",
      { ...attributes, "data-focus": `${tag} ${runs[0].name}` },
      tag,
    );
  });
}

/** Where a fork comes from. A click on a parent that is listed draws both. */
function originLink({ name, origin }) {
  if (!origin) return null;
  const { run, parent, step } = origin;
  const onclick = () => showAlone([...named(parent), ...named(name)]);
  const link = { onclick, title: "Draw the fork with its parent", "data-focus": `origin ${name}` };
  return [
    parent == null
      ? make("span.clipped", { title: run }, run.split(/[/\\]/).at(-1))
      : make("button.plain.link.clipped", link, clipName(parent)),
    ` at step ${count(step)}`,
  ];
}

/** Blanks and NaN go last either way. */
function sortedBy(items, value, order) {
  const blank = (one) => one == null || (order === byValue && /^nan$/i.test(one));
  return items
    .map((item) => [value(item), item])
    .sort(([a], [b]) =>
      blank(a) || blank(b) ? blank(a) - blank(b) : (view.down ? -1 : 1) * order(a, b),
    )
    .map(([, item]) => item);
}

function tableRows(columns, sorting) {
  const isByName = sorting.kind === "name";
  const sortRuns = (runs) => sortedBy(runs, sorting.value, isByName ? byText : byValue);
  // Among groups it is the best mean that wins.
  const groups = groupsOf(listedRuns);
  const winners = columns.map(({ mode, value, values }) => {
    if (!mode) return NaN;
    const all = isGrouped() ? groups.map(({ runs }) => values(runs)) : listedRuns.map(value);
    const { n, ...ends } = spread(all);
    return n > 1 ? ends[mode] : NaN;
  });
  const cell = (column, content, wins) =>
    make(`td.${column.kind}`, {}, wins ? make("b.winner", {}, content) : content);
  const runRow = (run) => () =>
    make(
      isGrouped() ? "tr.member" : "tr",
      { "data-name": run.name, "data-color": isChosen(run) ? colorOf(run.name) : null },
      columns.map((one, n) =>
        cell(one, one.cell(run), !isGrouped() && one.value(run) === winners[n]),
      ),
    );
  const groupRow = (group) => () =>
    make(
      "tr",
      { "data-group": group.name, "data-color": group.color },
      columns.map((one, n) =>
        cell(
          one,
          n ? one.cells(group.runs) : groupCell(group),
          one.values(group.runs) === winners[n],
        ),
      ),
    );
  if (!isGrouped()) return sortRuns(listedRuns).map(runRow);
  const value = (group) => (isByName ? group.place : sorting.values(group.runs));
  return sortedBy(groups, value, byValue).flatMap((group) => [
    groupRow(group),
    ...(openGroups.has(group.id) ? sortRuns(group.runs).map(runRow) : []),
  ]);
}

function toggleListed() {
  if (listedRuns.every(isChosen)) return changeView({ run: [""] });
  const others = listing.runs.filter((run) => !listedRuns.includes(run));
  changeView({ run: withRuns(listedRuns, withoutRuns(others)) });
}

/** Without those that say nothing about `runs`, as a folder may hold unrelated experiments. */
function tellingColumns(columns, runs) {
  const differing = differingAmong(runs);
  const place = ({ id, kind }) => (kind === "setting" ? differing.indexOf(id) : -1);
  const tells = (column) =>
    column.kind === "setting" && runs.length > 1
      ? place(column) >= 0
      : runs.some((run) => column.value(run) != null);
  const kept = columns.filter((column) => !runs.length || tells(column));
  const settings = kept.filter(({ kind }) => kind === "setting").sort((a, b) => place(a) - place(b));
  return kept.map((column) => (column.kind === "setting" ? settings.shift() : column));
}

function scrollToChosen() {
  const [row, scroller] = [$("#runs tr:has(td [aria-checked=true])"), $("#runs .scroller")];
  if (row && row.offsetTop + row.offsetHeight > scroller.clientHeight)
    scroller.scrollTop = row.offsetTop - $("#runs thead").offsetHeight;
}

function drawTable() {
  const every = tableColumns();
  const idOf = (column) => (column.kind === "setting" ? `setting:${column.id}` : column.id);
  const sorting = every.find((column) => idOf(column) === view.sort) ?? every[0];
  const { runs, hint } = filteredRuns(every);
  const columns = tellingColumns(every, runs);
  listedRuns = runs;

  const all = tick("Overlay all listed runs", runs, "muted", toggleListed);
  all.title = runs.every(isChosen) ? "Clear all" : all.ariaLabel;
  const heading = (column) => {
    const direction = column === sorting ? (view.down ? "descending" : "ascending") : null;
    const onclick = () => changeView({ sort: idOf(column), down: direction === "ascending" });
    const attributes = { onclick, title: column.id, "data-focus": idOf(column) };
    const button = make(
      "button.plain",
      attributes,
      make("small", {}, column.over),
      make("span", {}, column.label),
    );
    return make(
      `th.${column.kind}`,
      { "aria-sort": direction },
      column.kind === "name" && all,
      button,
    );
  };
  const rows = tableRows(columns, sorting);
  const body = rows.slice(0, rowLimit).map((makeRow) => makeRow());
  fill($("#runs thead"), withOneTabStop("THEAD", [make("tr", {}, columns.map(heading))]));
  fill($("#runs tbody"), withOneTabStop("TBODY", body));
  fill($("#filter-hint"), [hint]);

  const some = runs.length < listing.runs.length ? `${count(runs.length)} of ` : "";
  const chosen = listing.runs.filter(isChosen).length;
  fill($("#run-count"), [`${some}${count(listing.runs.length)} listed, ${count(chosen)} drawn`]);
  $("#all-rows").hidden = rows.length <= rowLimit;
  $("#all-rows").textContent = `List all ${count(rows.length)} rows`;
  if ($("#filter").value !== view.filter) $("#filter").value = view.filter;
  drawGroupControl();
}

$("#all-rows").onclick = () => {
  rowLimit = Infinity;
  render();
};
