// Asks the gateway once a second, and says how old the figures are.
import { $, time } from "./dom.js";
import { showDevices } from "./devices.js";
import { Points, showCharts, showEvents } from "./history.js";
import { showBackends, showCanaries, showClients, showCluster, showHolding, showPools, showTiles, showVerdict } from "./fleet.js";
import { showDecisions, showStory, showTrouble } from "./requests.js";

const POLL_MS = 1000;
const STALE_AFTER_MS = 3000;
const ranges = Object.fromEntries(["10m", "1h", "24h"].map((range) => [range, new Points(range)]));
const view = { range: "10m", backend: null, key: sessionStorage.getItem("dio-admin-key") };
let latest = null;
let failure = null;
let isAsking = false;

const isPressed = (id) => $(id).getAttribute("aria-pressed") === "true";

async function ask(path) {
  const headers = view.key ? { Authorization: `Bearer ${view.key}` } : {};
  const reply = await fetch(`debug/${path}`, { headers, signal: AbortSignal.timeout(10e3) });
  $("login").hidden = reply.status !== 401;
  if (reply.status === 401) throw new Error(view.key ? "that is not the admin key" : "it needs the admin key");
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  return reply.json();
}

async function refresh() {
  const [status, shown] = [await ask("status"), ranges[view.range]];
  await Promise.all([...new Set([ranges["10m"], shown])].map((points) => points.refresh(ask)));
  const since = shown.now - shown.length;
  const [events, trouble] = await Promise.all([ask(`events?since=${since}`), ask(`requests?since=${since}`)]);
  return { status, shown, events, trouble, at: Date.now() };
}

function render() {
  document.querySelector("main").hidden = !latest;
  if (!latest) return;
  const { status, shown, events, trouble } = latest;
  $("about").textContent = `${status.version} · ${status.strategy} routing · ${status.sheds}`;
  showVerdict(status, ranges["10m"]);
  showTiles(status, ranges["10m"]);
  showBackends(status, ranges["10m"], view.backend, isPressed("all-backends"));
  showDevices(status.switching);
  showCluster(status.cluster);
  showPools(status.pools);
  showCanaries(status.backends);
  showClients(status.clients);
  showHolding(status.holding);
  showCharts(shown, events);
  showEvents(events, isPressed("all-events"));
  showTrouble(trouble, isPressed("all-trouble"));
  showDecisions(status);
}

function showAge() {
  const age = Date.now() - latest?.at;
  const isStale = !isPressed("pause") && (Boolean(failure) || age > STALE_AFTER_MS);
  const state = isPressed("pause") ? "paused" : isStale ? (failure ?? "no answer") : latest ? "live" : "connecting";
  $("link").textContent = `● ${state}${latest && state !== "live" ? `; figures are ${time(Math.max(1000, age))} old` : ""}`;
  $("link").className = isStale ? "bad" : state === "live" ? "good" : "warn";
  document.querySelector("main").classList.toggle("stale", isStale);
  if (isStale) $("verdict").textContent = "The gateway does not answer, so what follows is old.";
}

async function poll() {
  showAge();
  if (isAsking || isPressed("pause")) return;
  isAsking = true;
  try {
    [latest, failure] = [await refresh(), null];
    render();
  } catch (error) {
    failure = $("login").hidden ? "no answer" : error.message;
  }
  isAsking = false;
  showAge();
}

// On the press, since a row may be drawn anew before the release. A key gives only a click.
function activate(event) {
  const button = event.target.closest("button");
  const isLink = button?.classList.contains("link");
  const isMouse = event.pointerType === "mouse";
  if (!button || (isLink && isMouse) !== (event.type === "pointerdown")) return;
  const { request, backend, range } = button.dataset;
  if (request) return void showStory(request, ask);
  if (backend) view.backend = view.backend === backend ? null : backend;
  if (range) {
    view.range = range;
    document.querySelectorAll("[data-range]").forEach((it) => it.setAttribute("aria-pressed", it === button));
    $("pause").setAttribute("aria-pressed", false);
  } else if (button.hasAttribute("aria-pressed")) {
    button.setAttribute("aria-pressed", !isPressed(button.id));
  }
  render();
  poll();
}

function onSubmit(id, act) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

onSubmit("search", () => showStory($("request-id").value.trim(), ask));
onSubmit("login", () => {
  sessionStorage.setItem("dio-admin-key", (view.key = $("key").value.trim()));
  poll();
});
addEventListener("pointerdown", activate);
addEventListener("click", activate);
addEventListener("resize", render);
setInterval(poll, POLL_MS);
poll();
