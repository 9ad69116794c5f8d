// The filter over the table of runs.
"use strict";

const FILTER_HELP =
  "Try a part of a name, sweep/*, failed, error, tag:paper, lr<0.01 or accuracy>=0.9.";

const asNumber = (value) => (String(value ?? "").trim() === "" ? NaN : Number(value));

/** `*` and `?` are wildcards. */
function wildcards(pattern) {
  const plain = pattern.replace(/[.+^${}()|[\]\\]/g, "\\$&");
  return new RegExp(`^${plain.replace(/\*+/g, ".*").replace(/\?/g, ".")}$`, "is");
}

function wordTest(word) {
  if (word.startsWith("tag:")) {
    const pattern = wildcards(word.slice(4) || "*");
    return (run) => (run.tags ?? []).some((tag) => pattern.test(tag));
  }
  const pattern = /[*?]/.test(word) && wildcards(word);
  return (run) => {
    if (own(run.finding_counts, word.replace(/s$/, ""))) return true;
    const facts = [
      run.name,
      run.state,
      run.note ?? "",
      run.tags ?? [],
      Object.values(run.settings),
    ];
    return facts.flat().some((text) => text.toLowerCase().includes(word) || pattern?.test?.(text));
  };
}

/** What a name in the filter stands for, as a function of a run; undefined if nothing. */
function filterField(name, columns) {
  const settings = unique(listing.runs.flatMap((run) => Object.keys(run.settings)));
  const fields = [
    ...settings.map((id) => ({ id, value: (run) => own(run.settings, id) })),
    ...columns.filter(({ id }) => id.startsWith("best:") === name.startsWith("best:")),
  ];
  const plain = (id) => id.toLowerCase().replace("best:", "").replace("/metric/", "/");
  const exact = fields.filter(({ id }) => plain(id) === plain(name));
  const ending = fields.filter(({ id }) =>
    [".", "/"].some((joint) => id.toLowerCase().endsWith(joint + plain(name))),
  );
  // A bare `accuracy` is the validation set's, and the training set's only if no run has another.
  const heldOut = ending.filter(({ id }) => !plain(id).startsWith("train/"));
  const meant = [exact, heldOut, ending].find((some) => some.length);
  return meant && ((run) => meant.map(({ value }) => value(run)).find((value) => value != null));
}

/** `{test(run)}` for a word, with a `hint` for the case that nothing passes. */
function filterTerm(word, columns) {
  const [, name, relation, wanted] = word.match(/^([^<>=!]+)(<=|>=|!=|==|<|>|=)(.*)$/) ?? [];
  if (!name || word.startsWith("tag:")) return { test: wordTest(word) };
  const field = filterField(name, columns);
  if (!field) return { test: wordTest(word), hint: `No setting or score is called “${name}”.` };
  if (!wanted) return { test: (run) => field(run) != null };
  const [b, pattern] = [asNumber(wanted), wildcards(wanted)];
  const test = (run) => {
    const value = field(run);
    const a = asNumber(value);
    // Whole numbers go by their digits, as a 64-bit seed is too long for a number.
    const isWhole = [value, wanted].every((one) => /^[1-9]\d*$/.test(one));
    const same = (a === b && !isWhole) || pattern.test(value);
    const results = { "<": a < b, ">": a > b, "<=": a <= b, ">=": a >= b, "!=": !same };
    return value != null && (results[relation] ?? same);
  };
  const needsNumber = /[<>]/.test(relation) && Number.isNaN(b);
  return { test, hint: needsNumber && `“${wanted}” is not a number.` };
}

/** The runs of which every word of the filter holds, and a `hint` if there are none. */
function filteredRuns(columns) {
  const tight = view.filter.toLowerCase().replace(/("[^"]*")|\s*([<>!=]=|[<>=])\s*/g, "$1$2");
  const words = tight.match(/(?:"[^"]*"|\S)+/g) ?? [];
  const terms = words.map((word) => filterTerm(word.replaceAll('"', ""), columns));
  const runs = listing.runs.filter((run) => terms.every(({ test }) => test(run)));
  const reason = terms.find(({ hint }) => hint)?.hint ?? "No run matches.";
  return { runs, hint: !runs.length && `${reason} ${FILTER_HELP}` };
}

$("#filter").oninput = (event) => changeView({ filter: event.target.value });
