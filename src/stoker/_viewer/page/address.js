// The view, and its copy in the address.
"use strict";

const DEFAULT_VIEW = {
  run: null, // names; "" keeps a free place, so that the others keep their colours
  x: "step",
  log: false,
  smooth: 0.3,
  zoom: [], // [from, to] in the units of x
  y: [], // "from:to:title" for each chart that is zoomed upright
  hide: [], // sources: batch, train, valid, ...; "" says that the legend was used
  more: false,
  filter: "",
  sort: "",
  down: false,
  layers: "",
  map: [], // the statistics chosen, such as "weights/std"
  group: [], // the settings by which runs are grouped
  band: "std",
  score: "", // the table's column that is drawn against the settings
  at: [], // "step:key" for each gallery that is not at its newest step
  parameter: "", // whose histograms are shown
  theme: "",
};

const view = {};
let lastInput = null;

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const [name, usual] of Object.entries(DEFAULT_VIEW)) {
    if (!given.has(name)) view[name] = usual;
    else if (typeof usual === "object") view[name] = given.getAll(name);
    else if (typeof usual === "boolean") view[name] = given.get(name) === "true";
    else view[name] = given.get(name);
  }
  // Anyone can edit an address.
  view.smooth = Math.min(1, Math.max(0, Number(view.smooth) || 0));
  view.zoom = view.zoom.map(Number).filter(Number.isFinite);
  if (view.zoom.length !== 2 || view.zoom[0] >= view.zoom[1]) view.zoom = [];
  if (!["step", "epoch", "time"].includes(view.x)) view.x = "step";
  if (view.band !== "range") view.band = "std";
  lastInput = null;
}

function writeAddress(isNewEntry = false) {
  const kept = new URLSearchParams();
  for (const [name, usual] of Object.entries(DEFAULT_VIEW)) {
    if (view[name] !== usual) for (const value of [view[name]].flat()) kept.append(name, value);
  }
  try {
    if (isNewEntry && location.hash !== `#${kept}`) history.pushState(null, "", `#${kept}`);
    else history.replaceState(null, "", `#${kept}`);
  } catch {
    // A report inside a sandboxed frame has no address of its own.
  }
}

/** Back undoes one change, but all of a word that was typed or of a slider's way. */
function changeView(changes) {
  const input = document.activeElement?.matches("input") ? Object.keys(changes).join() : null;
  Object.assign(view, changes);
  writeAddress(!input || input !== lastInput);
  lastInput = input;
  // Typing in the filter should not have to wait for thirty runs' curves.
  const isOfTable = Object.keys(changes).every((name) => ["filter", "sort", "down"].includes(name));
  if (!isOfTable) return render();
  drawTable();
  drawSweep();
}

const toggled = (list, item) =>
  list.includes(item) ? list.filter((other) => other !== item) : [...list, item];
