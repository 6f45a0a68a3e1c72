// Engines on demand: what is on each device, who waits for a model, and the switches so far.
import { $, count, element, fillTable, percent, small, time } from "./dom.js";

const SHOWN_MS = 600e3;
const RESTING_LISTED = 6;
const SHADES = { awake: "awake", draining: "awake", waking: "switching", stopping: "switching", failed: "failed" };

// An engine's states since `from`, as spans. Before its first known change it is left blank.
function spansOf(engine, { timeline, now_ms }, from) {
  const changes = timeline.filter((it) => it.backend === engine.backend);
  if (!changes.length) return [{ state: engine.state, ms: now_ms - from }];
  const steps = [{ state: "unknown", at_ms: from }, ...changes];
  const clamped = (at) => Math.max(from, steps[at]?.at_ms ?? now_ms);
  return steps.map((it, at) => ({ ...it, ms: clamped(at + 1) - clamped(at) })).filter((it) => it.ms > 0);
}

function lane(engine, switching, from) {
  const spans = spansOf(engine, switching, from).map(({ state, text, ms }) =>
    element("span", { class: SHADES[state] ?? "", title: `${text || state} (${time(ms)})`, style: { flexGrow: Math.round(ms / 100) + 1 } }));
  return element("div", { class: "lane" }, ...spans);
}

export function showDevices(switching) {
  const { devices, waiting, timeline, now_ms } = switching;
  $("devices").hidden = devices.length === 0;
  $("waiting").hidden = waiting.length === 0;
  const from = Math.max(now_ms - SHOWN_MS, Math.min(now_ms - 1000, timeline[0]?.at_ms ?? 0));
  $("devices-note").textContent = `the last ${time(now_ms - from)}: green is awake, and amber a switch`;
  const hasSwitched = new Set(timeline.filter((it) => it.text && it.at_ms >= from).map((it) => it.backend));
  const rows = devices.flatMap((device) => {
    const shown = device.engines.filter((it, at) => it.active || hasSwitched.has(it.backend) || at < RESTING_LISTED);
    return shown.map((engine, at) => ({ device, engine, isFirst: at === 0, more: device.engines.length - shown.length }));
  });
  const size = (device) => (device.size_bytes ? ` of ${count(device.size_bytes / 2 ** 30)} GiB` : "");
  const about = ({ device, more }) => (device.name ? percent(device.used) + size(device) : "") + (more ? `; ${more} more rest` : "");
  const tone = (state) => ({ awake: "good", failed: "bad", dead: "bad", asleep: "dim", stopped: "dim" })[state] ?? "";
  fillTable($("device-rows"), rows, [
    ["Device", (row) => (row.isFirst ? [row.device.name ?? "none", small(about(row))] : [])],
    ["Model", ({ engine }) => [engine.models.slice(0, 3).join(", ") || "–", small(engine.backend)]],
    ["State", ({ engine }) => element("span", { class: `word ${tone(engine.state)}` }, engine.state)],
    ["Timeline", ({ engine }) => (engine.state === "always up" ? [] : lane(engine, switching, from)), "wide half"],
  ]);
  fillTable($("waiting"), waiting, [
    ["Waiting for", (it) => [it.model, small(it.batch ? "batch work" : "")]],
    ["Requests", (it) => count(it.requests), "n"],
    ["Longest wait", (it) => time(it.longest_ms), "n"],
    ["Why", (it) => it.reason, "prose"],
  ]);
}
