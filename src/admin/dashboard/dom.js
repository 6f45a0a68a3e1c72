// Building blocks of a page. Text enters it as text nodes, never as markup.

export const PALETTE = ["#3b82f6", "#14b8a6", "#f59e0b", "#e5508a", "#8b5cf6", "#84b816", "#06b6d4", "#b7794b"];

export const $ = (id) => document.getElementById(id);
export const known = Number.isFinite;
export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const ratio = (a, b) => (b > 0 ? a / b : NaN);

const format = (write) => (value) => (known(value) ? write(value) : "–");
export const count = format((v) => v.toLocaleString("en", { maximumFractionDigits: v < 10 ? 1 : 0 }));
export const percent = format((v) => (v > 0 && v < 0.005 ? "<1%" : `${Math.round(v * 100)}%`));
export const time = format((ms) => {
  const [, size, unit] = [[7200e3, 3600e3, "h"], [120e3, 60e3, "min"], [1000, 1000, "s"]].find(([from]) => ms >= from) ?? [0, 1, "ms"];
  return `${count(ms / size)} ${unit}`;
});

export function element(tag, attributes, ...children) {
  const isSvg = ["svg", "path", "text"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

export const swatch = (background) => element("span", { class: "swatch", style: { background } });
export const small = (text) => element("small", {}, text ?? "");

// Changes only what differs, so that the focus, a selection or a click survives a refresh.
export function fill(parent, ...children) {
  [...parent.childNodes].slice(children.length).forEach((it) => it.remove());
  children.forEach((child, at) => (parent.childNodes[at] ? patch(parent.childNodes[at], child) : parent.append(child)));
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || !old.attributes) return old.replaceWith(fresh);
  old.getAttributeNames().filter((name) => !fresh.hasAttribute(name)).forEach((name) => old.removeAttribute(name));
  for (const { name, value } of fresh.attributes) {
    // The page's policy forbids setting a style as an attribute.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  fill(old, ...fresh.childNodes);
}

// A column is a title, what its cell holds for a row, and a class. On a phone a cell shows its title.
export function fillTable(table, rows, columns, ifEmpty = "") {
  const head = element("tr", {}, ...columns.map(([title, , kind]) => element("th", { class: kind ?? "" }, title)));
  const body = rows.map((row) => element("tr", {}, ...columns.map(([title, cell, kind]) =>
    element("td", { class: kind ?? "", "data-title": title }, ...[cell(row)].flat()))));
  if (!rows.length) body.push(element("tr", {}, element("td", { colspan: columns.length, class: "dim" }, ifEmpty)));
  fill(table.createTHead(), head);
  fillRows(table.tBodies[0] ?? table.createTBody(), body, table.classList.contains("still"));
}

// A row is known by the name in its first cell, and by how many before it have that name.
function byName(rows) {
  const seen = new Map();
  return new Map([...rows].map((row) => {
    const name = row.cells[0].firstChild?.textContent ?? "";
    seen.set(name, (seen.get(name) ?? 0) + 1);
    return [`${seen.get(name)} ${name}`, row];
  }));
}

// In a still table no row comes, goes or moves. Nor does the row with the keyboard's focus go.
function fillRows(body, rows, isStill) {
  const [old, fresh] = [byName(body.rows), byName(rows)];
  const wanted = [...fresh].map(([name, row]) => old.get(name) ?? row);
  for (const [name, row] of old) {
    if (fresh.has(name)) patch(row, fresh.get(name));
    else if (isStill || row.querySelector(":focus-visible")) row.classList.add("gone");
    else row.remove();
  }
  if (isStill) return;
  // A row that is moved loses the focus, so the others move round it.
  const focused = wanted.findIndex((row) => row.contains(document.activeElement));
  wanted.forEach((row, at) => {
    if (body.rows[at] === row) return;
    if (at === focused) body.append(...[...body.rows].slice(at, row.sectionRowIndex));
    else body.insertBefore(row, body.rows[at] ?? null);
  });
}
