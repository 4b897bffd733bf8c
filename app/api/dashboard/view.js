// What the viewer has chosen, and drawing the page without getting in their way.
import { render } from "./vendor/lit-html/lit-html.js";

export const view = {
  filter: "",
  order: "memory",
  chosen: undefined, // a sparse table's name
  lookUpBy: "id",
  lookUp: undefined, // the latest question, and its answer once that has come
};

const LONGEST_CLICK_MS = 3000; // Some presses, as on a scroll bar, never end in a click.
let page;
let pressedAt = -Infinity;

export function show(template) {
  page = template;
  addEventListener("pointerdown", () => (pressedAt = performance.now()));
  for (const end of ["click", "pointercancel"])
    addEventListener(end, () => (pressedAt = -Infinity));
  setInterval(refresh, 1000); // Ages go up even when no answer comes.
}

export function update(changes) {
  Object.assign(view, changes);
  draw();
}

/** A button that moved between the press and the release would lose the click. */
export function refresh() {
  if (performance.now() - pressedAt > LONGEST_CLICK_MS) draw();
}

function draw() {
  const focused = document.activeElement;
  render(page(), document.body);
  // A row that changes places is taken out and put back, which drops its focus.
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
}
