// Polls /debug/status and plots the differences between its counters.
// Everything from the gateway enters the page as text nodes, never as markup.

const POLL_MS = 1000;
const SPAN_S = 120;
const SMOOTH_S = 5;
const PALETTE = ["#3b82f6", "#14b8a6", "#f59e0b", "#e5508a", "#8b5cf6", "#84b816", "#06b6d4", "#b7794b"];
const TERM_PALETTE = ["#8494ab", "#e8804a", "#5b7fe0", "#58b89c", "#b57edc", "#d9b93c", "#d95f6c", "#4fb0d4"];
const GATEWAY = "#8a94a6";

const $ = (id) => document.getElementById(id);
const known = Number.isFinite;
const sum = (values) => values.reduce((a, b) => a + b, 0);
const ratio = (a, b) => (b > 0 ? a / b : NaN);
const format = (write) => (value) => (known(value) ? write(value) : "–");
const count = format((v) => v.toLocaleString("en", { maximumFractionDigits: v < 10 ? 1 : 0 }));
const percent = format((v) => `${Math.round(v * 100)}%`);
const time = format((ms) => (ms < 1000 ? `${count(ms)} ms` : `${count(ms / 1000)} s`));

function element(tag, attributes, ...children) {
  const isSvg = ["svg", "path", "text"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

// A name keeps its colour while others come and go.
function colours(palette) {
  const seen = new Map();
  return (name) => {
    if (!seen.has(name)) seen.set(name, palette[seen.size] ?? `hsl(${(seen.size * 137.5) % 360} 55% 55%)`);
    return seen.get(name);
  };
}
const backendColour = colours(PALETTE);
const termColour = colours(TERM_PALETTE);
const swatch = (background) => element("span", { class: "swatch", style: { background } });
const cell = (...children) => element("td", {}, ...children);
const number = (text) => element("td", { class: "n" }, text);
const emptyRow = (text) => element("tr", {}, element("td", { colspan: 10, class: "dim" }, text));

// What happened between two snapshots.
function measure(before, now) {
  const seconds = now.uptime_s - before.uptime_s;
  const earlier = new Map(before.backends.map((b) => [b.id, b.totals]));
  const grown = (totals, old) =>
    Object.fromEntries(Object.entries(totals).map(([key, value]) => [key, Math.max(0, value - (old?.[key] ?? 0))]));
  const all = grown(now.totals, before.totals);
  const deltas = now.backends.map((b) => grown(b.totals, earlier.get(b.id)));
  const sent = sum(deltas.map((d) => d.sent));
  const backends = now.backends.map((b, i) => [b.id, {
    share: ratio(deltas[i].sent, sent),
    firstToken: ratio(deltas[i].first_token_ms, deltas[i].first_tokens),
    reply: ratio(deltas[i].reply_ms, deltas[i].replies),
    cached: ratio(deltas[i].cached_tokens, deltas[i].prompt_tokens),
    decode: ratio(1000, b.decode_ms),
    load: b.in_flight,
  }]);
  return {
    backends: new Map(backends),
    rate: ratio(all.requests, seconds),
    output: ratio(all.output_tokens, seconds),
    firstToken: ratio(all.first_token_ms, all.first_tokens),
    shed: ratio(all.shed, all.requests),
    failed: ratio(all.failed, all.requests),
    queue: now.queue_depth,
  };
}

const CHARTS = [
  { title: "Traffic share", note: "of new requests", backend: "share", write: percent, top: 1, stacked: true },
  { title: "Learned speed", note: "output tokens a second, for one stream", backend: "decode", write: count },
  { title: "Latency", note: "mean time to the first token", backend: "firstToken", write: time, otherwise: { note: "mean time of a whole reply", backend: "reply" } },
  { title: "Cache hits", note: "prompt tokens that the engine had", backend: "cached", write: percent, top: 1 },
  { title: "Queue", note: "in flight; dashed, waiting in the gateway", backend: "load", gateway: "queue", write: count, least: 4 },
  { title: "Shed", note: "share of requests refused", gateway: "shed", write: percent, least: 0.1, colour: "var(--bad)" },
];
for (const chart of CHARTS) {
  chart.svg = element("svg", { role: "img", "aria-label": chart.title });
  chart.caption = element("small", {});
  $("charts").append(element("section", {}, element("h2", {}, chart.title, chart.caption), chart.svg));
}

// The lowest round number that is not below `value`, and whose half is round too.
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value * 0.999);
}

function seriesOf(chart, points) {
  const ids = [...new Set(points.flatMap((point) => [...point.backends.keys()]))];
  const series = (chart.backend ? ids : []).map((id) => ({
    colour: backendColour(id),
    values: points.map((point) => point.backends.get(id)?.[chart.backend]),
  }));
  if (chart.gateway) {
    const values = points.map((point) => point[chart.gateway]);
    series.push({ colour: chart.colour ?? GATEWAY, dashed: !chart.colour, values });
  }
  return series;
}

function draw(chart, points) {
  const hasData = (candidate) => seriesOf(candidate, points).some((s) => s.values.some(known));
  // A JSON reply has no first token.
  if (chart.otherwise && !hasData(chart) && hasData(chart.otherwise)) chart = { ...chart, ...chart.otherwise };
  const series = seriesOf(chart, points);
  const { width, height } = chart.svg.getBoundingClientRect();
  const [left, bottom] = [50, height - 18];
  const highest = Math.max(chart.least ?? 1, ...series.map((s) => Math.max(...s.values.filter(known))));
  const top = chart.top ?? roundUp(highest);
  const end = points.at(-1).at;
  const span = Math.min(SPAN_S, Math.max(20, end - points[0].at));
  const x = (i) => (width - ((end - points[i].at) / span) * (width - left)).toFixed(1);
  const y = (value) => (bottom - (Math.min(value, top) / top) * (bottom - 6)).toFixed(1);
  const label = (text, atX, atY, anchor) => element("text", { x: atX, y: atY, "text-anchor": anchor }, text);

  const nodes = [0, top / 2, top].flatMap((value) => [
    element("path", { class: "grid", d: `M${left},${y(value)}H${width}` }),
    label(chart.write(value), left - 6, Number(y(value)) + 4, "end"),
  ]);
  nodes.push(label(`${Math.round(span)} s ago`, left, height - 2, "start"), label("now", width, height - 2, "end"));
  const floor = points.map(() => 0);
  for (const { colour, dashed, values } of series) {
    const runs = [[]];
    values.forEach((value, i) => (known(value) ? runs.at(-1).push(i) : runs.push([])));
    const d = runs.filter((run) => run.length).map((run) => {
      const upper = run.map((i) => `${x(i)},${y(floor[i] + values[i])}`).join("L");
      if (!chart.stacked) return `M${upper}h0`;
      const lower = run.map((i) => `${x(i)},${y(floor[i])}`).reverse().join("L");
      run.forEach((i) => (floor[i] += values[i]));
      return `M${upper}L${lower}Z`;
    }).join("");
    const line = { class: "series", style: { stroke: colour, strokeDasharray: dashed ? "4 5" : "" } };
    nodes.push(element("path", { d, ...(chart.stacked ? { style: { fill: colour, opacity: 0.85 } } : line) }));
  }
  if (!hasData(chart)) nodes.push(label("nothing yet", (left + width) / 2, bottom / 3, "middle"));
  chart.caption.textContent = chart.note;
  chart.svg.replaceChildren(...nodes);
}

function showTiles(status, latest) {
  const serving = status.backends.filter((b) => b.serving).length;
  const tiles = [
    ["Backends serving", `${serving} of ${status.backends.length}`, serving ? serving < status.backends.length && "warn" : "bad"],
    ["Requests/s", count(latest.rate)],
    ["Output tokens/s", count(latest.output)],
    ["First token, mean", time(latest.firstToken)],
    ["Queued", count(latest.queue), latest.queue > 0 && "warn"],
    ["Held", count(status.holding.count), status.holding.count > 0 && "warn"],
    ["Shed", percent(latest.shed), latest.shed > 0 && "warn"],
    ["Failed", percent(latest.failed), latest.failed > 0 && "bad"],
  ];
  $("tiles").replaceChildren(...tiles.map(([name, value, tone]) =>
    element("div", {}, element("dt", {}, name), element("dd", { class: tone || "" }, value))));
}

function showBackends(status, latest) {
  const rows = status.backends.map((b) => {
    const tone = b.state === "up" ? "good" : b.serving || b.drained ? "warn" : "bad";
    const models = b.models.join(", ");
    return element("tr", {},
      element("td", { title: b.url }, swatch(backendColour(b.id)), b.id, element("small", {}, b.engine ?? "")),
      element("td", { title: b.reason ?? "" }, element("span", { class: tone }, b.state), element("small", {}, b.reason ?? "")),
      element("td", { title: models }, models),
      number(percent(latest.backends.get(b.id).share)),
      number(b.capacity ? `${b.in_flight} / ${b.capacity}` : count(b.in_flight)),
      number(count(ratio(1000, b.prefill_ms))),
      number(count(ratio(1000, b.decode_ms))),
      number(percent(b.kv_usage)),
      number(b.residents ? `${b.residents.count} · ${percent(ratio(b.residents.tokens, b.residents.capacity_tokens))}` : "–"),
      number(count(b.totals.served)));
  });
  $("backends").replaceChildren(...(rows.length ? rows : [emptyRow("No backends")]));
}

function showCluster(cluster) {
  $("cluster").hidden = !cluster;
  if (!cluster) return;
  const alone = `this one is alone: ${cluster.reason ?? "connecting"}`;
  $("cluster-note").textContent = cluster.shared ? "in flight counts all; rates, charts and clients are this one's" : alone;
  $("cluster-note").className = cluster.shared ? "" : "bad";
  $("gateways").replaceChildren(...cluster.gateways.map((gateway) => element("tr", {},
    cell(gateway.name, element("small", {}, gateway.this ? "this one" : "")),
    cell(gateway.version),
    number(count(gateway.in_flight)),
    number(count(gateway.queued)))));
}

function showCanaries(backends) {
  const canaries = backends.filter((b) => b.traffic_share != null);
  const row = (group, ...name) => {
    const total = (key) => sum(group.map((b) => b.totals[key]));
    // A failed attempt counts even if another backend then served the request.
    const errors = ratio(total("failed") + total("retried"), total("sent"));
    return element("tr", {},
      cell(...name),
      number(count(total("sent"))),
      number(known(errors) ? `${count(100 * Math.min(1, errors))}%` : "–"),
      number(time(ratio(total("first_token_ms"), total("first_tokens")))),
      number(time(ratio(total("reply_ms"), total("replies")))));
  };
  $("canaries").hidden = canaries.length === 0;
  $("canary-rows").replaceChildren(...canaries.flatMap((canary) => {
    const rest = backends.filter((b) => b.traffic_share == null && b.models.some((name) => canary.models.includes(name)));
    const share = element("small", {}, `${count(100 * canary.traffic_share)}% of new conversations`);
    return [row([canary], swatch(backendColour(canary.id)), canary.id, share), row(rest, `the other ${rest.length}`)];
  }));
}

function showClients({ configured, busiest, batch_queue_depth }) {
  $("clients").hidden = configured === 0;
  $("clients-note").textContent = `the busiest today (UTC), of ${count(configured)}; ${count(batch_queue_depth)} batch requests wait`;
  const rows = busiest.flatMap((client) => {
    const models = Object.entries(client.today);
    return (models.length ? models : [["", {}]]).map(([model, used], i) => element("tr", {},
      i ? cell() : element("td", { title: client.name }, client.name, element("small", {}, client.priority ?? "")),
      number(i || !client.priority ? "" : count(client.open)),
      element("td", { title: model }, model || "–"),
      ...["requests", "limited", "prompt_tokens", "cached_tokens", "output_tokens"].map((key) => number(count(used[key]))),
      number(count(used.estimated_prompt_tokens + used.estimated_output_tokens))));
  });
  $("client-rows").replaceChildren(...(rows.length ? rows : [emptyRow("No requests today")]));
}

function showHolding(holding) {
  $("holding").hidden = holding.count === 0;
  $("shortfall").textContent = `all would fit in ${count(holding.shortfall_tokens)} more tokens`;
  $("held").replaceChildren(...holding.longest.map((held) => element("tr", {},
    cell(held.request_id),
    cell(held.model),
    number(count(held.tokens)),
    number(time(held.waited_ms)),
    cell(held.reason.replaceAll("_", " ")))));
}

function showDecisions(decisions) {
  const size = (decision) => sum(decision.terms.map(([, ms]) => Math.abs(ms)));
  const largest = Math.max(1, ...decisions.map(size));
  const used = new Set();
  const rows = decisions.map((decision) => {
    decision.terms.forEach(([name]) => termColour(name));
    const parts = decision.terms.filter(([, ms]) => ms !== 0).map(([name, ms]) => {
      used.add(name);
      const style = { width: `${(100 * Math.abs(ms)) / largest}%`, background: termColour(name), opacity: ms < 0 ? 0.4 : 1 };
      return element("span", { title: `${name}: ${ms < 0 ? "−" : ""}${time(Math.abs(ms))}`, style });
    });
    return element("tr", {},
      cell(swatch(backendColour(decision.backend)), decision.backend),
      cell(decision.model),
      number(count(decision.tokens)),
      element("td", { class: decision.affinity_hit ? "good" : "dim" }, decision.affinity_hit ? "known" : "new"),
      number(time(decision.cost_ms)),
      cell(element("div", { class: "bar" }, ...parts)));
  });
  $("terms").replaceChildren(...[...used].map((name) => element("li", {}, swatch(termColour(name)), name)));
  $("decisions").replaceChildren(...(rows.length ? rows : [emptyRow("No requests yet")]));
}

let snapshots = [];
let points = [];
let paused = false;

function remember(status) {
  const last = snapshots.at(-1);
  // Counters start again with each process.
  if (last && (last.pid !== status.pid || last.uptime_s > status.uptime_s)) snapshots = [];
  snapshots.push(status);
  while (snapshots.length > 2 && status.uptime_s - snapshots[1].uptime_s >= SMOOTH_S) snapshots.shift();
  const at = performance.now() / 1000;
  points = [...points.filter((point) => at - point.at <= SPAN_S), { at, ...measure(snapshots[0], status) }];
}

function render() {
  const status = snapshots.at(-1);
  if (!status || paused) return;
  const budget = status.budget_ms == null ? "no shedding" : `budget ${time(status.budget_ms)}`;
  $("about").textContent = `${status.version} · ${status.strategy} routing · ${budget}`;
  showTiles(status, points.at(-1));
  showBackends(status, points.at(-1));
  showCluster(status.cluster);
  showCanaries(status.backends);
  showClients(status.clients);
  showHolding(status.holding);
  CHARTS.forEach((chart) => draw(chart, points));
  showDecisions(status.decisions);
}

function showLink(text, tone) {
  $("link").textContent = `● ${text}`;
  $("link").className = tone;
  document.querySelector("main").classList.toggle("stale", tone === "bad");
}

async function poll() {
  setTimeout(poll, POLL_MS);
  if (poll.busy) return;
  poll.busy = true;
  try {
    const reply = await fetch("debug/status", { signal: AbortSignal.timeout(5000) });
    if (!reply.ok) throw new Error(`status ${reply.status}`);
    const status = await reply.json();
    remember(status);
    showLink(status.ready ? "live" : "stopping", status.ready ? "good" : "warn");
  } catch (error) {
    showLink(`no answer: ${error.message}`, "bad");
  }
  poll.busy = false;
  render();
}

$("pause").addEventListener("click", () => {
  paused = !paused;
  $("pause").textContent = paused ? "Resume" : "Pause";
  $("pause").setAttribute("aria-pressed", paused);
  render();
});
addEventListener("resize", render);
poll();
