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
  return detail.error ? { ...run, color, unreadable: detail.error } : { ...run, color, detail };
}

async function render() {
  const turn = ++renders;
  drawTheme();
  if (!listing) return;
  document.title = `${listing.title} · Stoker`;
  $("#title").textContent = listing.title;
  $("#how-to").textContent = listing.how_to;
  $("#empty").hidden = listing.runs.length > 0;
  $("#runs").hidden = !listing.runs.length;
  if (!view.run && listing.runs.length) {
    const newest = [...listing.runs]
      .sort((a, b) => b.changed - a.changed)
      .slice(0, source.live ? 4 : COLORS);
    view.run = listing.runs.filter((run) => newest.includes(run)).map((run) => run.name);
    writeAddress();
  }
  if (view.run) drawTable(listing);

  $("main").ariaBusy = true;
  const chosen = await Promise.all(
    listing.runs.filter((run) => view.run.includes(run.name)).map(withDetail),
  );
  if (turn !== renders) return;
  shown = chosen.filter((run) => run.detail);
  $("#none-chosen").hidden = chosen.length > 0 || !listing.runs.length;
  $("#plots").hidden = !shown.length;
  drawFindings(chosen);
  drawControls();
  drawPanels();
  await Promise.all([drawCurves(), drawLayers()]);
  if (turn === renders) $("main").ariaBusy = false;
}

function showConnection(state, label) {
  $("#connection").dataset.state = state;
  $("#connection").textContent = label;
}

async function refresh() {
  const fresh = await source.runs().catch(() => ({ error: "server stopped" }));
  const wasLost = $("#connection").dataset.state === "lost";
  if (fresh.error) return showConnection("lost", fresh.error);
  showConnection(source.live ? "live" : "saved", source.live ? "live" : "saved report");
  // Drawing now would cut short a drag or a click; the next turn catches up.
  if (listing && pointerIsDown) return;
  if (!wasLost && JSON.stringify(fresh) === JSON.stringify(listing)) return;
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
addEventListener("hashchange", () => {
  readAddress();
  render();
});
prefersDark.onchange = render;

readAddress();
drawTheme();
follow();
