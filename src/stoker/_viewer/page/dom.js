// Making elements. Users' text only ever becomes text nodes and attribute values.
"use strict";

const $ = (selector) => document.querySelector(selector);

/** `make("td.number", {title, onclick}, ...children)`. Absent children and attributes are skipped. */
function make(kind, attributes = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (tag === "button") element.type = "button";
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child != null && child !== false));
  return element;
}

/** Make the children of `parent` equal to `wanted`, without disturbing any text that is selected. */
function patch(parent, wanted) {
  const selection = getSelection();
  wanted.forEach((child, place) => {
    const old = parent.childNodes[place];
    if (!old) return parent.append(child);
    if (old.isEqualNode(child)) return;
    if (selection.isCollapsed || !selection.containsNode(old, true)) return old.replaceWith(child);
    if (wanted.slice(place).some((later) => later.isEqualNode(old))) return old.before(child);
    if (old.nodeName !== child.nodeName || !old.attributes) return old.replaceWith(child);
    for (const name of old.getAttributeNames()) old.removeAttribute(name);
    for (const { name, value } of child.attributes) old.setAttribute(name, value);
    old.onclick = child.onclick;
    patch(old, [...child.childNodes]);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** Give `parent` these elements or texts, leaving alone those that are the same, and the focus. */
function fill(parent, children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.focus;
  patch(
    parent,
    children.filter(Boolean).map((child) => (child.nodeName ? child : new Text(child))),
  );
  if (focused) {
    const again = [...parent.querySelectorAll("[data-focus]")];
    again.find((element) => element.dataset.focus === focused)?.focus({ preventScroll: true });
  }
}

const themeColor = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

let clipName = (name) => name; // It is made anew for each listing.

const runLabel = ({ name, color }) =>
  make(
    "span.run-label",
    { title: name },
    make("i.dot", { style: `color:var(--${color})` }),
    clipName(name),
  );

/**
 * A function that makes one of the `texts()` fit its cell. A long one is cut only where it agrees
 * with the others, so that no two look the same.
 */
function clipper(texts) {
  const piecesOf = (text) => text.match(/\d+(?:\.\d+)?|\p{L}{1,12}|[^]/gu) ?? [];
  const starts = (pieces) => {
    let start = "";
    return pieces.map((piece) => (start += piece).slice(0, -piece.length));
  };
  let following; // For each beginning of a text, the pieces that come next.
  return (text) => {
    if (text.length <= 16 || text.length > 400) return text;
    if (!following) {
      following = new Map();
      for (const pieces of unique(texts()).map((one) => piecesOf(one.slice(0, 400))))
        starts(pieces).forEach((start, n) =>
          following.set(start, (following.get(start) ?? new Set()).add(pieces[n])),
        );
    }
    const pieces = piecesOf(text);
    const differs = starts(pieces).map((start) => following.get(start)?.size > 1);
    // The two pieces before a difference say what it is, as in `seed-3`. The end always shows.
    const stays = (n) => differs.slice(n, n + 3).includes(true) || n === pieces.length - 1;
    const parts = [];
    pieces.forEach((piece, n) => {
      if (parts.at(-1)?.stays === stays(n)) parts.at(-1).text += piece;
      else parts.push({ stays: stays(n), text: piece });
    });
    const spare = parts.filter((part) => !part.stays && part.text.length > 3);
    const spareLength = spare.reduce((sum, part) => sum + part.text.length, 0);
    const room = `(var(--room) - ${text.length - spareLength}ch)`;
    return parts.map((part) => {
      const style = `max-width:max(2.5ch, ${room} * ${part.text.length / spareLength})`;
      return spare.includes(part) ? make("span.clipped", { style }, part.text) : part.text;
    });
  };
}

/** Plotly reads labels as a small kind of HTML. */
const plotlyText = (text) =>
  text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

function showTooltip(pointer, children) {
  const tip = $("#tooltip");
  tip.replaceChildren(...children);
  tip.hidden = false;
  const fitsRight = pointer.clientX + tip.offsetWidth + 24 < innerWidth;
  const left = pointer.clientX + (fitsRight ? 16 : -16 - tip.offsetWidth);
  tip.style.left = `${Math.max(4, left)}px`;
  tip.style.top = `${Math.max(4, Math.min(pointer.clientY + 16, innerHeight - tip.offsetHeight - 4))}px`;
}

function hideTooltip() {
  $("#tooltip").hidden = true;
}
