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

// Leaves equal content in place, so that a selection or a click in it survives a refresh.
export function fill(parent, ...children) {
  const isSame = parent.childNodes.length === children.length && children.every((it, at) => it.isEqualNode(parent.childNodes[at]));
  if (!isSame) parent.replaceChildren(...children);
}

// A column is a title, what its cell holds for a row, and a class. On a phone a cell shows its title.
export function fillTable(table, rows, columns, ifEmpty = "") {
  const head = element("tr", {}, ...columns.map(([title, , kind]) => element("th", { class: kind ?? "" }, title)));
  const body = rows.map((row) => element("tr", {}, ...columns.map(([title, cell, kind]) =>
    element("td", { class: kind ?? "", "data-title": title }, ...[cell(row)].flat()))));
  if (!rows.length) body.push(element("tr", {}, element("td", { colspan: columns.length, class: "dim" }, ifEmpty)));
  fill(table, element("thead", {}, head), element("tbody", {}, ...body));
}
