// Draws the page from the view and the data, and keeps the data fresh.
"use strict";

const POLL_MILLISECONDS = 1500;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

let listing = null;
let shown = []; // the chosen runs that can be read, each with its `color` and `detail`
let renders = 0;
let pointerIsDown = false;

function drawTheme() {
  const dark = view.theme ? view.theme === "dark" : prefersDark.matches;
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  $("#theme").textContent = dark ? "Light" : "Dark";
  $("#theme").onclick = () => changeView({ theme: dark ? "light" : "dark" });
}

function drawControls() {
  for (const button of $("#axis").children) {
    button.ariaPressed = button.value === currentAxis();
    button.disabled = !hasAxis(button.value);
  }
  $("#log").ariaPressed = view.log;
  $("#touch-zoom").ariaPressed = touchZoom;
  $("#smooth").value = view.smooth;
  $("#reset").hidden = !currentZoom() && !view.y.length;
}

async function withDetail(run) {
  const detail = run.state === "damaged" ? run : await source.ask("run", run);
  const color = colorOf(run.name);
  if (detail.unanswered) return { ...run, color, unanswered: true };
  return detail.error ? { ...run, color, unreadable: detail.error } : { ...run, color, detail };
}

/** Starting Plotly blocks the page for half a second, so the server gets all its work first. */
async function withDetails(runs) {
  const asked = runs.map(withDetail);
  if (!window.Plotly && isGrouped() && !view.zoom.length && runs.length) {
    const first = await Promise.race(asked);
    if (first.detail) askAhead(runs, first);
    loadPlotly();
  }
  return Promise.all(asked);
}

/** Say which of the chosen runs are not drawn, and why. */
function drawNotices(chosen) {
  const listed = new Set(listing.runs.map((run) => run.name));
  const gone = (view.run ?? []).filter((name) => name && !listed.has(name));
  const unanswered = chosen.filter((run) => run.unanswered).map((run) => run.name);
  const unknown = view.group.filter((name) => !grouping.settings.includes(name));
  const some = (names) =>
    names.slice(0, 5).join(", ") + (names.length > 5 ? ` and ${names.length - 5} more` : "");
  const forget = () => changeView({ run: view.run.map((name) => (listed.has(name) ? name : "")) });
  const notice = (...words) => make("p.notice.card", {}, words);
  fill($("#notices"), [
    gone.length &&
      notice(
        `There is no run ${some(gone)} here. It may have been moved, renamed or deleted. `,
        make("button.plain.link", { onclick: forget }, "Dismiss"),
      ),
    unknown.length && notice(`No run has the setting ${some(unknown)}, so it makes no groups.`),
    unanswered.length &&
      notice(`The server does not answer, so ${some(unanswered)} cannot be shown yet.`),
  ]);
  $("#none-chosen").hidden = chosen.length + gone.length > 0 || !listing.runs.length;
}

async function render() {
  const turn = ++renders;
  drawTheme();
  if (!listing) return;
  document.title = `${listing.title} · Stoker`;
  fill($("#title"), [listing.title]);
  fill($("#how-to"), [listing.how_to]);
  $("#empty").hidden = listing.runs.length > 0;
  $("#runs").hidden = !listing.runs.length;
  regroup();
  clipName = clipper(() => [...listing.runs, ...grouping.groups].map(({ name }) => name));
  if (!view.run && listing.runs.length) {
    const newest = [...listing.runs]
      .sort((a, b) => b.changed - a.changed)
      .slice(0, isGrouped() ? Infinity : source.live ? 4 : COLORS);
    view.run = listing.runs.filter((run) => newest.includes(run)).map((run) => run.name);
    writeAddress();
  }
  provideColors(isGrouped() ? colorOrders[grouping.settings].length : (view.run?.length ?? 0));
  const isNew = !$("#runs tbody tr");
  if (view.run) drawTable();
  if (isNew) scrollToChosen();

  $("main").ariaBusy = true;
  // Until the answers come, what is drawn of runs that are no longer chosen is out of sight.
  $("main").classList.toggle(
    "outdated",
    shown.some((run) => !view.run?.includes(run.name)),
  );
  const chosen = await withDetails(
    listing.runs.filter(isChosen).sort((a, b) => byText(a.name, b.name)),
  );
  if (turn !== renders) return;
  shown = chosen.filter((run) => run.detail);
  $("#plots").hidden = !shown.length;
  fitFrame();
  highlight(highlighted);
  drawNotices(chosen);
  drawFindings(chosen.filter((run) => !run.unanswered));
  drawControls();
  drawPanels();
  await Promise.all([drawCurves(), drawSweep(), drawLayers(), drawMedia()]);
  if (turn !== renders) return;
  $("main").ariaBusy = isWaiting();
  $("main").classList.remove("outdated");
}

function drawConnection() {
  const state = source.connection?.state ?? "saved";
  const labels = {
    saved: "saved report",
    waiting: "waiting for the server",
    lost: "server stopped",
  };
  $("#connection").dataset.state = state;
  fill($("#connection"), [labels[state] ?? state]);
}

async function refresh() {
  const fresh = await source.runs();
  drawConnection();
  if (fresh?.error) {
    $("#connection").dataset.state = "lost";
    fill($("#connection"), [fresh.error]);
  }
  if (!fresh || fresh.error) return;
  // Drawing now would cut short a drag or a click; the next turn catches up.
  if (listing && pointerIsDown) return;
  if (JSON.stringify(fresh) === JSON.stringify(listing)) return;
  listing = fresh;
  await render();
}

async function follow() {
  const start = performance.now();
  try {
    if (!document.hidden || !listing) await refresh();
  } finally {
    // Slow answers are asked for less often, to leave the processor to training.
    const pause = Math.max(POLL_MILLISECONDS, 2 * (performance.now() - start));
    if (source.live) setTimeout(follow, Math.min(pause, 20 * POLL_MILLISECONDS));
  }
}

for (const button of $("#axis").children)
  button.onclick = () => changeView({ x: button.value, zoom: [] });
$("#log").onclick = () => changeView({ log: !view.log, y: [] });
$("#smooth").oninput = (event) => changeView({ smooth: Number(event.target.value) });
$("#reset").onclick = resetZoom;
$("#more-charts").onclick = () => changeView({ more: !view.more });
$("#touch-zoom").onclick = () => {
  touchZoom = !touchZoom;
  render();
};
for (const type of ["pointerdown", "pointermove", "pointerup", "pointercancel"]) {
  addEventListener(type, (event) => (pointerIsDown = event.buttons > 0), true);
}
addEventListener("scroll", hideTooltip);
addEventListener("pointerdown", hideTooltip, true);
addEventListener("hashchange", () => {
  readAddress();
  render();
});
prefersDark.onchange = render;
if (source.live) {
  source.connection.onchange = () => {
    drawConnection();
    if (!isWaiting()) render();
  };
}

readAddress();
drawTheme();
follow();
