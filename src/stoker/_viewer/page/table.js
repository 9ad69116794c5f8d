// The table of runs: filtering, sorting and choosing.
"use strict";

const COLORS = 8;
const SEVERITIES = ["error", "warning", "note"];
let rowLimit = 100;

const colorOf = (name) => `run${view.run.indexOf(name) % COLORS}`;
const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : undefined);
const byText = new Intl.Collator("en", { numeric: true }).compare;

function toggleRun(name) {
  const run = [...view.run];
  const place = run.indexOf(name);
  if (place >= 0) run[place] = "";
  else run[run.includes("") ? run.indexOf("") : run.length] = name;
  changeView({ run });
}

/** Each column has an `id`, `value(run)` to sort and filter by, and `cell(run)` to show. */
function tableColumns(listing) {
  const column = (id, over, label, kind, value, cell = value) => ({
    id,
    over,
    label,
    kind,
    value,
    cell,
  });
  const setting = (name) => {
    const value = (run) => own(run.settings, name);
    const cell = (run) => make("span.clipped", { title: value(run) }, value(run) ?? "–");
    const cut = name.lastIndexOf(".");
    return column(
      name,
      name.slice(0, Math.max(0, cut)),
      name.slice(cut + 1),
      "setting",
      value,
      cell,
    );
  };
  const score = (key) => {
    const [set, ...rest] = key.replace("/metric/", "/").split("/");
    const field = (id, over, label, name) => {
      const value = (run) => own(run.scores, key)?.[name] ?? undefined;
      return column(id, over, label, "number", value, (run) => formatNumber(value(run)));
    };
    const last = field(key, rest.length ? set : "", rest.join("/") || set, "last");
    const modes = listing.runs.map((run) => own(run.scores, key)?.mode).filter(Boolean);
    if (set === "train" || !modes.length) return [last];
    const best = field(`best:${key}`, "best", last.label, "best");
    const values = listing.runs.map(best.value).filter((value) => value !== undefined);
    const top = values.length > 1 && Math[modes[0]](...values);
    const mark = (run) => make(best.value(run) === top ? "b.winner" : "span", {}, best.cell(run));
    return [last, { ...best, cell: mark }];
  };
  const gravity = (run) => SEVERITIES.reduce((sum, one) => sum * 1000 + run.finding_counts[one], 0);
  return [
    column("name", "", "run", "name", (run) => run.name, nameCell),
    column("state", "", "state", "text", (run) => run.state, stateCell),
    column("findings", "", "findings", "text", gravity, findingsCell),
    ...listing.scores.flatMap(score),
    ...listing.differing.map(setting),
    column(
      "step",
      "",
      "step",
      "number",
      (run) => run.step,
      (run) => run.step && count(run.step),
    ),
    column(
      "time",
      "",
      "time",
      "number",
      (run) => run.seconds,
      (run) => formatDuration(run.seconds),
    ),
  ];
}

function tick(label, checked, color, onclick) {
  const attributes = { role: "checkbox", "aria-checked": checked, "aria-label": label, onclick };
  return make("button.tick", {
    ...attributes,
    "data-focus": label,
    style: `color:var(--${color})`,
  });
}

function nameCell({ name }) {
  const chosen = view.run.includes(name);
  const alone = { title: name, "data-focus": name, onclick: () => changeView({ run: [name] }) };
  return [
    tick(`Overlay ${name}`, chosen, chosen ? colorOf(name) : "muted", () => toggleRun(name)),
    make("button.plain.clipped", alone, name),
  ];
}

function stateCell(run) {
  const partly = run.progress != null && run.state !== "finished";
  const share = partly && make("span.muted", {}, ` ${Math.floor(run.progress * 100)}%`);
  return [make("span.state", { "data-state": run.state, title: run.error }, run.state), share];
}

function findingsCell(run) {
  return SEVERITIES.filter((severity) => run.finding_counts[severity]).map((severity) =>
    make(`span.badge.${severity}`, {}, plural(run.finding_counts[severity], severity)),
  );
}

const asNumber = (value) => (String(value ?? "").trim() === "" ? NaN : Number(value));

/** Every word must hold: `lr<0.01` or `size=64` of a column or setting, else text anywhere. */
function matches(run, columns) {
  return view.filter
    .toLowerCase()
    .split(/\s+/)
    .every((word) => {
      const facts = Object.entries(run.settings);
      const [, name, relation, wanted] = word.match(/^([^<>=]+)(<=|>=|<|>|=)(.+)$/) ?? [];
      const named = [...facts, ...columns.map((column) => [column.id, column.value(run)])].filter(
        ([id]) => id.toLowerCase().replace(/^.*[./]/, "") === name || id.toLowerCase() === name,
      );
      if (!named.length) {
        const words = [run.name, run.state, ...facts.map(([, value]) => value)];
        return words.some((text) => text.toLowerCase().includes(word));
      }
      const exact = named.filter(([id]) => id.toLowerCase() === name);
      return (exact.length ? exact : named).some(([id, value]) => {
        if (id.startsWith("best:") && !name.startsWith("best:")) return false;
        const [a, b] = [asNumber(value), asNumber(wanted)];
        const same = a === b || String(value).toLowerCase() === wanted;
        return { "<": a < b, ">": a > b, "<=": a <= b, ">=": a >= b, "=": same }[relation];
      });
    });
}

/** Blanks and NaN go last either way. */
function sortedRuns(runs, column) {
  const blank = (value) => value == null || /^nan$/i.test(value);
  return [...runs].sort((one, other) => {
    const [a, b] = [column.value(one), column.value(other)];
    if (column.kind === "name") return (view.down ? -1 : 1) * byText(a, b);
    if (blank(a) || blank(b)) return blank(a) - blank(b);
    const gap = asNumber(a) - asNumber(b);
    return (view.down ? -1 : 1) * (Number.isNaN(gap) ? byText(a, b) : gap);
  });
}

function drawTable(listing) {
  const columns = tableColumns(listing);
  const idOf = (column) => (column.kind === "setting" ? `setting:${column.id}` : column.id);
  const sortedBy = columns.find((column) => idOf(column) === view.sort) ?? columns[0];
  const runs = sortedRuns(
    listing.runs.filter((run) => matches(run, columns)),
    sortedBy,
  );

  // The handler reads the table when clicked, as this element may outlive these rows.
  const firstRows = () =>
    [...$("#runs tbody").rows].slice(0, COLORS).map((row) => row.dataset.name);
  const chosen = listing.runs.filter((run) => view.run.includes(run.name)).length;
  const all = tick(
    chosen ? "Clear all" : `Overlay the first ${COLORS}`,
    chosen ? "mixed" : false,
    "muted",
    () => changeView({ run: chosen ? [""] : ["", ...firstRows()].slice(runs.length ? 1 : 0) }),
  );
  all.title = all.ariaLabel;
  const heading = (column) => {
    const direction = column === sortedBy ? (view.down ? "descending" : "ascending") : null;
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
  const row = (run) =>
    make(
      "tr",
      { "data-name": run.name },
      columns.map((one) => make(`td.${one.kind}`, {}, one.cell(run))),
    );
  fill($("#runs thead"), [make("tr", {}, columns.map(heading))]);
  fill($("#runs tbody"), runs.slice(0, rowLimit).map(row));

  const some = runs.length < listing.runs.length ? `${count(runs.length)} of ` : "";
  $("#run-count").textContent = `${some}${count(listing.runs.length)} listed, ${chosen} drawn`;
  $("#all-rows").hidden = runs.length <= rowLimit;
  $("#all-rows").textContent = `List all ${count(runs.length)} runs`;
  if ($("#filter").value !== view.filter) $("#filter").value = view.filter;
}

$("#filter").oninput = (event) => changeView({ filter: event.target.value });
$("#all-rows").onclick = () => {
  rowLimit = Infinity;
  render();
};
