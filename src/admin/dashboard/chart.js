// A chart of lines or stacked areas over time, with marks, a legend and a readout under the pointer.
import { element, fill, known, swatch } from "./dom.js";

const [LEFT, BELOW, ABOVE] = [52, 18, 10];
const MARK_REACH_PX = 8;
const MOST_MARKS_READ = 3;

// The lowest round number that is not below `value`, and whose half is round too.
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value * 0.999);
}

export class Chart {
  constructor(parent, title) {
    this.svg = element("svg", { role: "img", "aria-label": title });
    this.note = element("small", {});
    this.legend = element("ul", { class: "legend" });
    this.readout = element("p", { class: "readout", hidden: "" });
    parent.append(element("section", { class: "chart" }, element("h2", {}, title, this.note), this.svg, this.readout, this.legend));
    this.svg.addEventListener("pointermove", (event) => this.read(event));
    this.svg.addEventListener("pointerdown", (event) => this.read(event));
    this.svg.addEventListener("pointerleave", (event) => (this.readout.hidden = event.pointerType === "mouse"));
  }

  // `series` have a value for each of `times`. A line breaks where two times are over a `step` apart.
  // A `minor` series is thin, and named only under the pointer. `marks` have `at`, `text` and `tone`.
  draw(plot) {
    const { series, from, to, write, writeTime, marks = [] } = (this.plot = plot);
    const { width, height } = this.svg.getBoundingClientRect();
    const highest = Math.max(plot.least ?? 1, ...series.map((it) => Math.max(...it.values.filter(known))));
    const [top, bottom] = [plot.top ?? roundUp(highest), height - BELOW];
    this.x = (at) => Math.round(10 * (LEFT + (Math.max(0, at - from) / (to - from || 1)) * (width - LEFT))) / 10;
    this.y = (value) => Math.round(10 * (bottom - (Math.min(value, top) / top) * (bottom - ABOVE))) / 10;
    const label = (text, x, y, anchor) => element("text", { x, y, "text-anchor": anchor }, text);

    const nodes = [0, top / 2, top].flatMap((value) => [
      element("path", { class: "grid", d: `M${LEFT},${this.y(value)}H${width}` }),
      label(write(value), LEFT - 6, this.y(value) + 4, "end"),
    ]);
    for (const [at, anchor] of [[from, "start"], [(from + to) / 2, "middle"], [to, "end"]]) {
      nodes.push(label(writeTime(at), this.x(at), height - 2, anchor));
    }
    const floor = plot.times.map(() => 0);
    const shapes = series.map((it) => this.shape(it, floor));
    nodes.push(...(plot.stacked ? shapes : shapes.reverse()));
    for (const tone of ["dim", "warn", "bad"]) {
      const places = new Set(marks.filter((it) => it.tone === tone).map((it) => Math.round(this.x(it.at))));
      const d = [...places].map((x) => `M${x},${bottom}V5l-3,-5h6l-3,5`).join("");
      if (d) nodes.push(element("path", { class: `mark ${tone}`, d }));
    }
    if (!series.some((it) => it.values.some(known))) nodes.push(label(plot.ifEmpty ?? "nothing yet", (LEFT + width) / 2, bottom / 3, "middle"));
    this.svg.replaceChildren(...nodes);
    this.note.textContent = plot.note;

    const minor = series.filter((it) => it.minor);
    const named = [...series.filter((it) => !it.minor), ...minor.slice(0, 1).map((it) => ({ ...it, name: `${minor.length} others` }))];
    fill(this.legend, ...named.map((it) => element("li", {}, swatch(it.colour), it.name)));
  }

  shape({ values, colour, minor, dashed }, floor) {
    const { times, step, stacked } = this.plot;
    const runs = [];
    values.forEach((value, i) => {
      if (!known(value)) return;
      const goesOn = runs.at(-1)?.at(-1) === i - 1 && times[i] - times[i - 1] < 1.5 * step;
      if (goesOn) runs.at(-1).push(i);
      else runs.push([i]);
    });
    const d = runs.map((run) => {
      const upper = run.map((i) => `${this.x(times[i])},${this.y((stacked ? floor[i] : 0) + values[i])}`).join("L");
      if (!stacked) return `M${upper}h0`;
      const lower = run.map((i) => `${this.x(times[i])},${this.y(floor[i])}`).reverse().join("L");
      run.forEach((i) => (floor[i] += values[i]));
      return `M${upper}L${lower}Z`;
    }).join("");
    const style = { stroke: colour, fill: stacked ? colour : "", strokeDasharray: dashed ? "4 5" : "" };
    return element("path", { d, class: `${stacked ? "area" : "series"} ${minor ? "minor" : ""}`, style });
  }

  read(event) {
    const { times, series, step, stacked, write, writeTime, marks = [] } = this.plot ?? { times: [] };
    const box = this.svg.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const nearest = (items, distance) => items.reduce((best, it) => (distance(it) < distance(best) ? it : best), items[0]);
    const i = nearest([...times.keys()], (at) => Math.abs(this.x(times[at]) - x));
    if (i === undefined) return;
    const isNear = Math.abs(this.x(times[i]) - x) <= Math.max(MARK_REACH_PX, this.x(times[i] + step) - this.x(times[i]));
    const present = series.filter((it) => isNear && known(it.values[i]));
    const pointed = stacked ? null : nearest(present, (it) => Math.abs(this.y(it.values[i]) - y));
    const values = present.filter((it) => !it.minor || it === pointed).map((it) => `${it.name} ${write(it.values[i])}`);
    const events = marks.filter((it) => Math.abs(this.x(it.at) - x) <= MARK_REACH_PX).slice(-MOST_MARKS_READ);
    const lines = events.map((it) => element("span", { class: it.tone }, `${writeTime(it.at)}: ${it.text}`));
    if (values.length) lines.unshift(element("span", {}, `${writeTime(times[i])}: ${values.join(" · ")}`));
    this.readout.replaceChildren(...lines);
    this.readout.hidden = !lines.length;
  }
}
