// What is wrong with the chosen runs, gravest first.
"use strict";

const FINDINGS_SHOWN = 4;
let allFindings = false;

/** The doctor's findings, and what else the reader must know first: damage, a crash, a kill. */
function troubles(run) {
  const found = run.detail?.findings ?? [];
  const step = run.detail && run.step;
  const trouble = (code, message, fix) => [
    { severity: "error", code, message, fix, step },
    ...found,
  ];
  if (run.unreadable) return trouble("damaged", run.unreadable);
  if (run.state === "dead") {
    return trouble(
      "dead",
      "The process ended without notice.",
      "Run the same command again to go on.",
    );
  }
  return run.detail.crash ? trouble("failed", run.detail.crash) : found;
}

const withCode = (text) =>
  text.split(/`([^`\n]+)`/).map((part, place) => (place % 2 ? make("code", {}, part) : part));

function zoomToStep(name, step) {
  const run = shown.find((one) => one.name === name);
  const reach = Math.max(10, run.step / 40);
  changeView({ zoom: [toX(run, Math.max(0, step - reach)), toX(run, step + reach)], y: [] });
  $("#curves").firstElementChild?.scrollIntoView({ block: "nearest", behavior: "smooth" });
}

function findingCard(run, finding, named) {
  const { severity, code, where, step, message, fix } = finding;
  const zoom = {
    title: "Zoom to this step",
    "data-run": run.name,
    onclick: () => zoomToStep(run.name, step),
  };
  return make(
    `article.finding.card.${severity}`,
    {},
    make(
      "div.heading",
      {},
      make(`span.badge.${severity}`, {}, severity),
      make("b", {}, code),
      where && make("code", {}, where),
      step > 0 && make("button.plain.link", zoom, `step ${count(step)}`),
      step === 0 && make("span.muted", {}, "before training"),
      named && runLabel(run),
    ),
    make("p", {}, withCode(message)),
    fix && make("p.fix", {}, make("b", {}, "Fix "), withCode(fix)),
  );
}

function drawFindings(runs) {
  const found = runs.flatMap((run) => troubles(run).map((finding) => ({ run, finding })));
  const rank = ({ finding }) => SEVERITIES.indexOf(finding.severity);
  found.sort((a, b) => rank(a) - rank(b));
  const cards = found
    .slice(0, allFindings ? Infinity : FINDINGS_SHOWN)
    .map(({ run, finding }) => findingCard(run, finding, runs.length > 1));
  const onclick = () => {
    allFindings = !allFindings;
    render();
  };
  const label = allFindings ? "Show fewer" : `Show all ${found.length} findings`;
  $("#findings").hidden = !runs.length;
  fill($("#findings"), [
    ...cards,
    found.length > FINDINGS_SHOWN &&
      make("button.plain.more", { onclick, "data-focus": "more" }, label),
    !found.length && make("p.clean", {}, "No findings recorded."),
  ]);
}
