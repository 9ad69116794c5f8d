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

const runLabel = (run) =>
  make("span.run-label", {}, make("i.dot", { style: `color:var(--${run.color})` }), run.name);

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
