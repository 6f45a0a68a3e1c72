// Asks the gateway once a second, and says how old the figures are.
import { $, time } from "./dom.js";
import { showDevices } from "./devices.js";
import { Points, showCharts, showEvents } from "./history.js";
import { showBackends, showCanaries, showClients, showCluster, showHolding, showNear, showPools, showTiles, showVerdict } from "./fleet.js";
import { showDecisions, showOpen, showStory, showTrouble } from "./requests.js";
import { keepRowsStill } from "./still.js";

const POLL_MS = 1000;
const STALE_AFTER_MS = 3000;
const ranges = Object.fromEntries(["10m", "1h", "24h"].map((range) => [range, new Points(range)]));
const view = { range: "10m", backend: null, key: sessionStorage.getItem("dio-admin-key") };
let latest = null;
let answeredAt = NaN;
let failure = null;
let isAsking = false;

const isPressed = (id) => $(id).getAttribute("aria-pressed") === "true";

// A header holds only bytes, and no control character.
function authorization(key) {
  const bytes = new TextEncoder().encode(key.replace(/\p{Cc}/gu, "?"));
  return { Authorization: `Bearer ${Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")}` };
}

function refusal(key) {
  if (!key) return "it needs the admin key";
  const [odd] = key.match(/[^ -~]/u) ?? [];
  const code = odd?.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return `that is not the admin key${odd ? `; it has the character ${odd} (U+${code})` : ""}`;
}

async function ask(path) {
  const { key } = view;
  const reply = await fetch(`debug/${path}`, { headers: key ? authorization(key) : {}, signal: AbortSignal.timeout(10e3) });
  $("login").hidden = reply.status !== 401;
  if (reply.status === 401) throw new Error(refusal(key));
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  return reply.json();
}

async function figuresWith(status) {
  const shown = ranges[view.range];
  await Promise.all([...new Set([ranges["10m"], shown])].map((points) => points.refresh(ask)));
  const since = shown.now - shown.length;
  const [events, trouble, open] = await Promise.all([`events?since=${since}`, `requests?since=${since}`, "requests?open=true"].map(ask));
  return { status, shown, events, trouble, open, at: Date.now() };
}

function render() {
  document.querySelector("main").hidden = !latest;
  if (!latest) return;
  const { status, shown, events, trouble, open } = latest;
  $("about").textContent = `${status.version} · ${status.strategy} routing · ${status.sheds}${status.ready ? "" : " · stopping"}`;
  showTiles(status, ranges["10m"]);
  showBackends(status, ranges["10m"], view.backend, isPressed("all-backends"));
  showDevices(status.switching);
  showCluster(status.cluster);
  showPools(status.pools);
  showCanaries(status.backends);
  showClients(status.clients);
  showNear(status.clients.near);
  showHolding(status);
  showCharts(shown, events);
  showEvents(events, isPressed("all-events"));
  showOpen(open, isPressed("all-open"));
  showTrouble(trouble, isPressed("all-trouble"));
  showDecisions(status);
}

function showAge() {
  const age = Date.now() - latest?.at;
  const isStale = Boolean(failure) || Date.now() - answeredAt > STALE_AFTER_MS;
  const state = isStale ? (failure ?? "no answer") : isPressed("pause") ? "paused" : latest ? "live" : "connecting";
  $("link").textContent = `● ${state}${latest && state !== "live" ? `; figures are ${time(Math.max(1000, age))} old` : ""}`;
  $("link").className = isStale ? "bad" : state === "live" ? "good" : "warn";
  document.querySelector("main").classList.toggle("stale", isStale);
  if (isStale) $("verdict").textContent = "The gateway does not answer, so what follows is old.";
}

// Pause stops the figures, but not the verdict.
async function poll() {
  showAge();
  if (isAsking) return;
  isAsking = true;
  try {
    const status = await ask("status");
    const isWanted = () => !latest || !isPressed("pause");
    const fresh = isWanted() && (await figuresWith(status));
    [answeredAt, failure] = [Date.now(), null];
    showVerdict(status.troubles);
    if (fresh && isWanted()) {
      latest = fresh;
      render();
    }
  } catch (error) {
    failure = $("login").hidden ? "no answer" : error.message;
  }
  isAsking = false;
  showAge();
}

function chooseRange(range) {
  sessionStorage.setItem("dio-range", (view.range = range));
  document.querySelectorAll("[data-range]").forEach((it) => it.setAttribute("aria-pressed", it.dataset.range === range));
}

function activate(event) {
  const button = event.target.closest("button");
  if (!button) return;
  const { request, backend, range } = button.dataset;
  if (request) return void showStory(request, ask);
  if (backend) view.backend = view.backend === backend ? null : backend;
  if (range) {
    chooseRange(range);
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
chooseRange(Object.keys(ranges).find((it) => it === sessionStorage.getItem("dio-range")) ?? view.range);
keepRowsStill();
addEventListener("click", activate);
addEventListener("resize", render);
setInterval(poll, POLL_MS);
poll();
