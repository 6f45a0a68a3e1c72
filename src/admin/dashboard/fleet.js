// The gateway as it is now: what is wrong, its figures, pools, backends, gateways, canaries and clients.
import { $, PALETTE, count, element, fill, fillTable, percent, ratio, small, sum, swatch, time } from "./dom.js";
import { TONES, backendColour, nameBackends } from "./history.js";
import { storyLink } from "./requests.js";

const RATES_OVER_MS = 5000;
const BACKENDS_LISTED = 10;
const TROUBLES_LISTED = 5;

const isIntended = (backend) => ["drained", "disabled"].includes(backend.state);
const isSwitched = (backend) => ["asleep", "stopped", "waking", "draining", "stopping"].includes(backend.state);
const isOdd = (b) => !isSwitched(b) && (b.state !== "up" || b.slow || b.reason);
const toneOf = (b) => (!b.serving && !isIntended(b) ? "bad" : isOdd(b) ? "warn" : "good");
const someOf = (names) => names.slice(0, 3).join(", ") + (names.length > 3 ? ` +${names.length - 3}` : "");
const byTrouble = (backends) => ["bad", "warn", "good"].flatMap((tone) => backends.filter((it) => toneOf(it) === tone));
const sentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;
const dayAndTime = (at) => new Date(at).toLocaleString("en-GB", { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });
const money = (nanos) => (nanos > 0 && nanos < 5e6 ? "<0.01" : (nanos / 1e9).toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 }));

// The gateway judges, so that the page agrees with `dio status` and the alerts.
export function showVerdict(troubles) {
  const lines = troubles.slice(0, TROUBLES_LISTED).map((it) => [TONES[it.level], sentence(it.text)]);
  if (troubles.length > lines.length) lines.push(["dim", `And ${troubles.length - lines.length} more, which dio status lists.`]);
  if (!troubles.length) lines.push(["good", "Nothing is wrong."]);
  fill($("verdict"), ...lines.map(([tone, text]) => element("p", { class: `finding ${tone}` }, text)));
}

export function showTiles(status, recent) {
  const rate = (a, b) => ratio(recent.latest(RATES_OVER_MS, a), recent.latest(RATES_OVER_MS, b));
  const [shed, failed] = [rate("shed", "requests"), rate("failed", "requests")];
  const serving = status.backends.filter((b) => b.serving).length;
  const tiles = [
    ["Backends serving", `${serving} of ${status.backends.length}`, serving ? serving < status.backends.length && "warn" : "bad"],
    ["Requests/s", count(rate("requests", "seconds"))],
    ["Output tokens/s", count(rate("generated_tokens", "seconds"))],
    ["First token, mean", time(rate("first_token_ms", "first_tokens"))],
    ["Queued", count(status.queue_depth), status.queue_depth > 0 && "warn"],
    ["Held", count(status.holding.count), status.holding.count > 0 && "warn"],
    ["Shed", percent(shed), shed > 0 && "warn"],
    ["Failed", percent(failed), failed > 0 && "bad"],
  ];
  fill($("tiles"), ...tiles.map(([name, value, tone]) =>
    element("div", {}, element("dt", {}, name), element("dd", { class: tone || "" }, value))));
}

export function showPools(pools = []) {
  $("pools").hidden = pools.length === 0;
  fillTable($("pool-rows"), [...pools.filter((it) => !it.serving), ...pools.filter((it) => it.serving)], [
    ["Pool", (it) => [it.name, small(it.kind)]],
    ["Backends", (it) => someOf(it.backends)],
    ["Models", (it) => someOf(it.models) || "–"],
    ["Serving", (it) => `${it.serving} of ${it.backends.length}`, "n"],
    ["Queued", (it) => count(it.queued), "n"],
  ]);
}

export function showBackends({ backends }, recent, chosen, showsAll) {
  const sorted = byTrouble(backends);
  const standsOut = (it) => backends.length <= PALETTE.length || toneOf(it) !== "good";
  nameBackends([...new Set([...sorted.filter((it) => it.id === chosen), ...sorted.filter(standsOut)])].map((it) => it.id));
  const sent = (backend) => recent.latest(RATES_OVER_MS, "sent", backend.id);
  const allSent = sum(backends.map(sent));
  const free = (it) => (it.free_mb == null ? "" : `, ${count(it.free_mb / 1024)} GB free`);
  const gpu = (it) => `${it.name}: ${count(it.temperature_c)} °C${free(it)}${it.throttled_by ? ", throttled" : ""}`;
  fillTable($("backends"), showsAll ? sorted : sorted.slice(0, BACKENDS_LISTED), [
    ["Backend", (b) => [element("button", { class: "link", "data-backend": b.id, title: b.url }, swatch(backendColour(b.id)), b.id), small(b.engine)]],
    ["State", (b) => [element("span", { class: b.serving && isSwitched(b) ? "dim" : toneOf(b) }, b.state), small(b.reason ?? b.slow)], "prose"],
    ["Models", (b) => someOf(b.models)],
    ["Share", (b) => percent(ratio(sent(b), allSent)), "n"],
    ["In flight", (b) => (b.capacity ? `${b.in_flight} / ${b.capacity}` : count(b.in_flight)), "n"],
    ["Prefill/s", (b) => count(ratio(1000, b.prefill_ms)), "n"],
    ["Decode/s", (b) => count(ratio(1000, b.decode_ms)), "n"],
    ["KV cache", (b) => percent(b.kv_usage), "n"],
    ["Residents", (b) => (b.residents ? `${b.residents.count} · ${percent(ratio(b.residents.tokens, b.residents.capacity_tokens))}` : "–"), "n"],
    ["Served", (b) => count(b.totals.served), "n"],
    ...(backends.some((b) => b.gpus.length) ? [["GPUs", (b) => b.gpus.map(gpu).join("; ") || "–", "prose"]] : []),
  ], "No backends");
  $("all-backends").hidden = backends.length <= BACKENDS_LISTED;
}

export function showCluster(cluster) {
  $("cluster").hidden = !cluster;
  if (!cluster) return;
  $("cluster-note").textContent = cluster.shared ? "in flight counts all; rates, charts and clients are this one's" : "this one is alone";
  fillTable($("gateways"), cluster.gateways, [
    ["Gateway", (it) => [it.name, small(it.this ? "this one" : "")]],
    ["Version", (it) => it.version],
    ["In flight", (it) => count(it.in_flight), "n"],
    ["Queued", (it) => count(it.queued), "n"],
  ]);
}

export function showCanaries(backends) {
  const rows = backends.filter((b) => b.traffic_share != null).flatMap((canary) => {
    const rest = backends.filter((b) => b.traffic_share == null && b.models.some((name) => canary.models.includes(name)));
    const name = [canary.id, small(`${count(100 * canary.traffic_share)}% of new conversations`)];
    return [{ name, group: [canary] }, { name: `the other ${rest.length}`, group: rest }];
  });
  const total = (row, key) => sum(row.group.map((b) => b.totals[key]));
  $("canaries").hidden = rows.length === 0;
  fillTable($("canary-rows"), rows, [
    ["Backend", (row) => row.name],
    ["Requests", (row) => count(total(row, "sent")), "n"],
    // A failed attempt counts even if another backend then served the request.
    ["Errors", (row) => percent(Math.min(1, ratio(total(row, "failed") + total(row, "retried"), total(row, "sent")))), "n"],
    ["First token, mean", (row) => time(ratio(total(row, "first_token_ms"), total(row, "first_tokens"))), "n"],
    ["Reply, mean", (row) => time(ratio(total(row, "reply_ms"), total(row, "replies"))), "n"],
  ]);
}

export function showClients({ configured, busiest, batch_queue_depth }) {
  $("clients").hidden = configured === 0;
  $("clients-note").textContent = `the busiest today (UTC), of ${count(configured)}; ${count(batch_queue_depth)} batch requests wait`;
  const rows = busiest.flatMap((client) => {
    const models = Object.entries(client.today);
    return (models.length ? models : [["", {}]]).map(([model, used], at) => ({ client, model, used, isFirst: at === 0 }));
  });
  const counted = { Requests: "requests", Limited: "limited", Prompt: "prompt_tokens", Cached: "cached_tokens", Output: "output_tokens" };
  fillTable($("client-rows"), rows, [
    ["Client", ({ client }) => [client.name, small(client.priority)]],
    ["Model", ({ model }) => model || "–"],
    ["Open", ({ client, isFirst }) => (isFirst && client.priority ? count(client.open) : "–"), "n"],
    ...Object.entries(counted).map(([title, key]) => [title, ({ used }) => count(used[key]), "n"]),
    ["Estimated", ({ used }) => count(used.estimated_prompt_tokens + used.estimated_output_tokens), "n"],
    ["Cost", ({ used }) => (used.cost_nanos ? money(used.cost_nanos) : "–"), "n"],
  ], "No requests today");
}

export function showNear(near) {
  $("near").hidden = near.length === 0;
  fillTable($("near-rows"), near, [
    ["Who", (it) => it.who],
    ["Limit", (it) => it.limit],
    ["Used", (it) => element("span", { class: it.part >= 1 ? "bad" : "warn" }, `${Math.floor(100 * it.part)}%`), "n"],
    ["Returns", (it) => (it.returns_at ? dayAndTime(it.returns_at) : "–"), "n"],
  ], "Nobody");
}

export function showHolding({ holding, backends }) {
  $("holding").hidden = holding.count === 0;
  const longest = holding.count > holding.longest.length ? `the longest ${holding.longest.length} of ` : "";
  const memories = backends.filter((it) => it.serving && it.residents).map((it) => it.residents);
  const [used, size] = ["tokens", "capacity_tokens"].map((key) => count(sum(memories.map((it) => it[key]))));
  $("shortfall").textContent = `${longest}${count(holding.count)}; conversations fill ${used} of the ${size} tokens that they may, `
    + `and all would fit in ${count(holding.shortfall_tokens)} more`;
  fillTable($("held"), holding.longest, [
    ["Request", (held) => storyLink(held.request_id)],
    ["Model", (held) => held.model],
    ["Tokens", (held) => count(held.tokens), "n"],
    ["Waited", (held) => time(held.waited_ms), "n"],
    ["Why", (held) => held.reason.replaceAll("_", " ")],
  ], "None");
}
