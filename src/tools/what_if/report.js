// Draws a study. Its text enters the page as text nodes, never as markup.
import { $, PALETTE, count, element, fillTable, time } from "../../admin/dashboard/dom.js";
import { Chart } from "../../admin/dashboard/chart.js";

const study = JSON.parse($("study").textContent);
const paragraphs = (lines, tone) => lines.map((line) => element("p", { class: tone }, line));
const rowColour = (index) => (index ? PALETTE[(index - 1) % PALETTE.length] : "var(--text)");

$("about").textContent = `recorded from ${study.started}`;
$("verdict").append(
  ...paragraphs(study.findings, study.isTrusted ? "finding" : "finding bad"),
  ...paragraphs(study.opening, ""),
  ...paragraphs(study.notes, "dim"));

fillTable($("scenarios"), study.rows, study.columns.map((title, at) => [title, (row) => row.cells[at], at ? "n" : ""]));
fillTable($("engines"), study.engines, [
  ["Backend", (engine) => engine.name],
  ["Fitted to, requests", (engine) => count(engine.fitted_to), "n"],
  ["Prefill, tokens/s", (engine) => count(1000 / engine.prefill_ms), "n"],
  ["Decode, tokens/s", (engine) => count(1000 / engine.step_ms), "n"],
  ["KV memory, tokens", (engine) => count(engine.kv_tokens), "n"],
  ["Host memory, tokens", (engine) => count(engine.host_tokens), "n"],
  ["At once", (engine) => count(engine.max_seqs), "n"],
]);

function bars(title, key) {
  const longest = Math.max(1, ...study.rows.map((row) => row.figures[key]));
  const lines = study.rows.flatMap(({ cells, figures }, index) => {
    const style = { width: `${(100 * figures[key]) / longest}%`, background: rowColour(index) };
    return [element("span", {}, cells[0]), element("div", { class: "bar" }, element("span", { style })), element("span", { class: "n" }, time(figures[key]))];
  });
  $("charts").append(element("section", {}, element("h2", {}, title), element("div", { class: "bars" }, ...lines)));
}

function timeline(title, isShown) {
  const chart = new Chart($("charts"), title);
  const step = study.spanMs / study.rows[0].figures.timeline_ms.length;
  const all = study.rows.map(({ cells, figures }, index) => ({ name: cells[0], colour: rowColour(index), values: figures.timeline_ms }));
  const times = all[0].values.map((_, index) => index * step);
  const series = all.filter((_, index) => isShown(index));
  return () => chart.draw({ note: "mean time of a whole reply", from: 0, to: times.at(-1), step, times, series, write: time, writeTime: time });
}

bars("Whole reply, mean", "total_mean_ms");
bars("First token, p95", "first_token_p95_ms");
const draws = [timeline("The simulation against the recording", (index) => index < 2)];
if (study.rows.length > 2) draws.push(timeline("The strategies", (index) => index >= 2 && index < 5));
const drawAll = () => draws.forEach((draw) => draw());
addEventListener("resize", drawAll);
drawAll();
