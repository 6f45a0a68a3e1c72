// Keeps the table under a finger or a pointer where it is. Its figures still change, as does all
// above it, but no row moves and nothing above it changes its height.

// A pointer that was left on a table must not keep new rows out of it for ever.
const STILL_FOR_MS = 5000;
let stillTable = null;
let stillTimer = null;

function release() {
  stillTable?.classList.remove("still");
  stillTable = null;
  for (const part of document.querySelectorAll(".kept, .shut")) {
    part.classList.remove("kept", "shut");
    part.style.height = "";
  }
}

function hold(table) {
  const parts = [...document.querySelector("main").children];
  const own = table.closest("section");
  // A story changes only when it is asked for.
  for (const part of parts.slice(0, parts.indexOf(own)).filter((it) => it.id !== "one-request")) {
    part.style.height = `${part.getBoundingClientRect().height}px`;
    part.classList.add(part.hidden ? "shut" : "kept");
  }
  own.classList.add("kept");
  table.classList.add("still");
  stillTable = table;
}

function follow(event) {
  const table = event.target.closest?.("table");
  clearTimeout(stillTimer);
  if (table !== stillTable) {
    release();
    if (table) hold(table);
  }
  if (!event.buttons) stillTimer = setTimeout(release, STILL_FOR_MS);
}

export function keepRowsStill() {
  ["pointermove", "pointerdown", "pointerup", "pointercancel"].forEach((type) => addEventListener(type, follow));
  addEventListener("keydown", release);
}
