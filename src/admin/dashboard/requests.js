// Single requests: the latest decisions, those that are open or in trouble, and one's whole story.
import { $, PALETTE, count, element, fill, fillTable, small, sum, swatch, time } from "./dom.js";
import { clock } from "./history.js";

const TERM_COLOURS = ["#8494ab", ...PALETTE, "#d9b93c", "#d95f6c"];
const STORIES_LISTED = 8;

const asker = (story) => [story.client ?? "–", small(story.user)];
export const storyLink = (id) => element("button", { class: "link id", "data-request": id }, id);

export function showDecisions({ decisions, first_token_weight }) {
  const largest = Math.max(1, ...decisions.map((it) => sum(it.terms.map(([, ms]) => Math.abs(ms)))));
  const used = new Map();
  const bar = (decision) => element("div", { class: "bar" }, ...decision.terms.flatMap(([name, ms], at) => {
    if (ms === 0) return [];
    used.set(name, TERM_COLOURS[at]);
    return element("span", { style: { width: `${(100 * Math.abs(ms)) / largest}%`, background: TERM_COLOURS[at], opacity: ms < 0 ? 0.4 : 1 } });
  }));
  const cost = (ms) => (ms > 0 ? time(ms) : "");
  fillTable($("decisions"), decisions, [
    ["Request", (it) => storyLink(it.request_id)],
    ["Time", (it) => clock(it.at_ms), "tight"],
    ["Model", (it) => it.model],
    ["Tokens", (it) => count(it.tokens), "n"],
    ["Went to", (it) => [it.backend, small(cost(it.cost_ms))]],
    ["Why", (it) => [it.reason, small(it.affinity_hit ? "it has the prefix" : "")]],
    ["Runner-up", ({ runner_up }) => (runner_up ? [runner_up[0], small(cost(runner_up[1]))] : "–")],
    ["Cost terms", bar, "wide"],
  ], "No requests yet");
  const weighted = (name) => (used.has("first token") && ["wait", "first token"].includes(name) ? `${name} × ${first_token_weight}` : name);
  fill($("terms"), ...[...used].map(([name, colour]) => element("li", {}, swatch(colour), weighted(name))));
}

export function showTrouble(stories, showsAll) {
  fillTable($("trouble"), showsAll ? stories : stories.slice(0, STORIES_LISTED), [
    ["Request", (it) => storyLink(it.id)],
    ["Time", (it) => clock(it.at_ms), "tight"],
    ["Trouble", (it) => element("span", { class: it.outcome === "ok" ? "warn" : "bad" }, it.trouble.replaceAll("_", " "))],
    ["Client", asker],
    ["Model", (it) => it.model ?? "–"],
    ["Backends", (it) => it.backends.join(", ") || "–"],
    ["Took", (it) => time(it.total_ms), "n"],
  ], "None in this time");
  $("all-trouble").hidden = stories.length <= STORIES_LISTED;
}

export function showOpen(stories, showsAll) {
  const isOverdue = (it) => it.trouble.endsWith("overdue");
  const sorted = [...stories].sort((a, b) => isOverdue(b) - isOverdue(a) || a.at_ms - b.at_ms);
  fillTable($("open"), showsAll ? sorted : sorted.slice(0, STORIES_LISTED), [
    ["Request", (it) => storyLink(it.id)],
    ["State", (it) => element("span", { class: isOverdue(it) ? "warn" : "" }, it.trouble)],
    ["Client", asker],
    ["Model", (it) => it.model ?? "–"],
    ["Backend", (it) => it.backends.at(-1) ?? "–"],
    ["Open for", (it) => time(it.total_ms), "n"],
  ], "None");
  $("all-open").hidden = stories.length <= STORIES_LISTED;
}

export async function showStory(id, ask) {
  const told = (story) => element("div", {}, ...story.lines.map((line) => element("p", { class: line.startsWith(" ") ? "detail" : "" }, line)));
  const kept = "It keeps the latest requests, and for a day those that were slow or failed.";
  const say = (text) => [element("p", { class: "dim" }, text)];
  $("request-id").value = id;
  try {
    const stories = await ask(`requests?id=${encodeURIComponent(id)}`);
    $("story").replaceChildren(...(stories.length ? stories.map(told) : say(`This gateway has no story of ${id}. ${kept}`)));
  } catch (error) {
    $("story").replaceChildren(...say(`No answer: ${error.message}`));
  }
  $("story").parentElement.scrollIntoView({ block: "nearest" });
}
