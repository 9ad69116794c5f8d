// The table by keyboard: its heading and its body are one stop of Tab each, and arrows move within.
"use strict";

const tabStops = { THEAD: null, TBODY: null };

const buttonsIn = (element) => [...element.querySelectorAll("button")];

/** Of the buttons in `rows`, leave to Tab only the one that had the focus last. */
function withOneTabStop(part, rows) {
  const buttons = rows.flatMap(buttonsIn);
  const stop = buttons.find((button) => button.dataset.focus === tabStops[part]) ?? buttons[0];
  for (const button of buttons) button.tabIndex = button === stop ? 0 : -1;
  return rows;
}

$("#runs table").addEventListener("focusin", ({ target }) => {
  const part = target.closest("thead, tbody");
  tabStops[part.tagName] = target.dataset.focus;
  withOneTabStop(part.tagName, [...part.rows]);
});

$("#runs table").onkeydown = (event) => {
  const rows = [...event.currentTarget.rows];
  const row = event.target.closest("tr");
  const [down, across] = [rows.indexOf(row), buttonsIn(row).indexOf(event.target)];
  const moves = {
    ArrowUp: [down - 1, across],
    ArrowDown: [down + 1, down ? across : Math.min(across, 1)],
    ArrowLeft: [down, across - 1],
    ArrowRight: [down, across + 1],
    PageUp: [Math.max(1, down - 8), across],
    PageDown: [down + 8, across],
    Home: [1, across],
    End: [Infinity, across],
  };
  if (!Object.hasOwn(moves, event.key) || event.altKey || event.metaKey) return;
  event.preventDefault();
  const nearest = (items, place) => items[Math.max(0, Math.min(place, items.length - 1))];
  const [toRow, toButton] = moves[event.key];
  const button = nearest(buttonsIn(nearest(rows, toRow)), toButton);
  button.focus({ preventScroll: true });
  button.scrollIntoView({ block: "nearest", inline: "nearest" });
};

// The browser takes a row under the sticky heading to be in sight.
$("#runs tbody").addEventListener("focusin", ({ target }) => {
  const hidden = $("#runs th").getBoundingClientRect().bottom - target.getBoundingClientRect().top;
  if (hidden > 0) $("#runs .scroller").scrollTop -= hidden + 6;
});
