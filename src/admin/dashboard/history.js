// The gateway's own record of the last day: charts, and the events that are marked on them.
import { $, PALETTE, count, element, fillTable, known, percent, ratio, sum, time } from "./dom.js";
import { Chart } from "./chart.js";

const OTHERS = "#8a94a6";
export const TONES = { info: "dim", warn: "warn", error: "bad" };
const EVENTS_LISTED = 8;
const MOST_EVENTS_LISTED = 500;
const SHORTEST_SPAN_MS = 60e3;

export function clock(ms, withSeconds = true) {
  const date = new Date(ms);
  const weekday = date.toDateString() === new Date().toDateString() ? undefined : "short";
  return date.toLocaleString("en-GB", { weekday, hour: "2-digit", minute: "2-digit", second: withSeconds ? "2-digit" : undefined });
}

// The points of one range, of which only the newest are fetched again.
export class Points {
  all = [];

  constructor(range) {
    this.range = range;
  }

  async refresh(ask) {
    const reply = await ask(`charts?range=${this.range}&since=${this.all.at(-1)?.at ?? 0}`);
    const named = (names, list) => Object.fromEntries(names.map((name, at) => [name, list[at]]));
    const fresh = reply.points.map(({ at_ms, all, backends }) => ({
      at: at_ms,
      all: named(reply.names.all, all),
      backends: new Map(Object.entries(backends).map(([id, sums]) => [id, named(reply.names.backends, sums)])),
    }));
    [this.now, this.step, this.length] = [reply.now_ms, reply.step_ms, reply.length_ms];
    const isKept = (point) => point.at >= this.now - this.length && point.at < (fresh[0]?.at ?? Infinity);
    this.all = [...this.all.filter(isKept), ...fresh];
  }

  // The sum over the last while of a gateway's figure, or of a backend's.
  latest(ms, name, backend) {
    const points = this.all.filter((point) => point.at + this.step > this.now - ms);
    return sum(points.map((point) => (backend ? point.backends.get(backend) : point.all)?.[name] ?? 0));
  }
}

// A backend keeps its colour while it stays among the named. In a large fleet those are the ones
// in trouble and the one that was chosen; the rest are grey.
const colours = new Map();
export const backendColour = (id) => colours.get(id) ?? OTHERS;

export function nameBackends(wanted) {
  const named = wanted.slice(0, PALETTE.length);
  [...colours.keys()].filter((id) => !named.includes(id)).forEach((id) => colours.delete(id));
  for (const id of named.filter((it) => !colours.has(it))) {
    colours.set(id, PALETTE.find((colour) => ![...colours.values()].includes(colour)));
  }
}

const over = (a, b) => (sums) => ratio(sums[a], sums[b]);
const share = (sums, point) => ratio(sums.sent, (point.sent ??= sum([...point.backends.values()].map((it) => it.sent))));
const CHARTS = [
  { title: "Latency", note: "mean time to the first token", backend: over("first_token_ms", "first_tokens"), write: time, otherwise: { note: "mean time of a whole reply", backend: over("reply_ms", "replies") } },
  { title: "Learned speed", note: "output tokens a second, for one stream", backend: over("speed", "speed_seconds"), write: count },
  { title: "Traffic share", note: "of new requests", backend: share, write: percent, top: 1, stacked: true },
  { title: "Cache hits", note: "prompt tokens that the engine had", backend: over("cached_tokens", "reported_tokens"), write: percent, top: 1, needsReports: true },
  { title: "Queue", note: "requests in flight", backend: (sums, point) => ratio(sums.in_flight, point.all.seconds), write: count, least: 4, gateway: [{ name: "waiting in the gateway", of: over("waiting", "seconds"), colour: "var(--text)", dashed: true }] },
  { title: "Not served", note: "share of requests", write: percent, least: 0.1, gateway: [{ name: "shed", of: over("shed", "requests"), colour: "var(--warn)" }, { name: "failed", of: over("failed", "requests"), colour: "var(--bad)" }] },
].map((kind) => ({ ...kind, chart: new Chart($("charts"), kind.title) }));

function seriesOf(kind, points) {
  const ids = kind.backend ? [...new Set(points.flatMap((point) => [...point.backends.keys()]))] : [];
  const backends = ids.map((id) => ({
    name: id,
    colour: backendColour(id),
    minor: !colours.has(id),
    values: points.map((point) => (point.backends.has(id) ? kind.backend(point.backends.get(id), point) : NaN)),
  }));
  const own = (kind.gateway ?? []).map((it) => ({ ...it, values: points.map((point) => it.of(point.all)) }));
  return [...own, ...backends.sort((a, b) => a.minor - b.minor)];
}

export function showCharts({ all, now, step, length }, events) {
  // A point that has only begun would make the line's end jump.
  const points = all.filter((point) => point.all.seconds >= Math.min(2, step / 1000) || point !== all.at(-1));
  const from = Math.max(now - length, Math.min(points[0]?.at ?? now, now - SHORTEST_SPAN_MS));
  const marks = events.filter((it) => it.at_ms >= from).map((it) => ({ at: it.at_ms, text: it.text, tone: TONES[it.level] }));
  const times = points.map((point) => Math.min(now, point.at + step / 2));
  const hasReplies = points.some((point) => [...point.backends.values()].some((it) => it.replies > 0));
  const hasData = (series) => series.some((it) => it.values.some(known));
  for (let kind of CHARTS) {
    // A JSON reply has no first token.
    if (kind.otherwise && hasReplies && !hasData(seriesOf(kind, points))) kind = { ...kind, ...kind.otherwise };
    const ifEmpty = kind.needsReports && hasReplies ? "not reported" : undefined;
    const writeTime = (at) => clock(at, now - from < 1800e3);
    kind.chart.draw({ ...kind, series: seriesOf(kind, points), times, from, to: now, step, marks, ifEmpty, writeTime });
  }
}

export function showEvents(events, showsAll) {
  fillTable($("events"), events.slice(showsAll ? -MOST_EVENTS_LISTED : -EVENTS_LISTED).reverse(), [
    ["Time", (event) => clock(event.at_ms), "tight"],
    ["What happened", (event) => element("span", { class: event.level === "info" ? "" : TONES[event.level] }, event.text), "prose"],
  ], "Nothing in this time");
  $("all-events").hidden = events.length <= EVENTS_LISTED;
}
