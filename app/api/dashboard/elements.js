// Building blocks. In a template, a string only ever becomes text, so users' text stays text.
import { repeat } from "./vendor/lit-html/directives/repeat.js";
import { html, nothing } from "./vendor/lit-html/lit-html.js";

export { html, nothing, repeat };

export const quiet = (text) => html`<span class="quiet">${text}</span>`;
export const alarm = (text) => html`<span class="alarm">${text}</span>`;

export const bar = (value, max, text) =>
  html`<span class="figure"><progress max=${max} value=${value}></progress>${text}</span>`;

export const onSubmit = (act) => (event) => {
  event.preventDefault();
  act(event.target.elements);
};

/**
 * `columns` gives each heading's cell for an item. A row keeps its elements, and so its focus and
 * selection, for as long as its `key` is listed. On a phone, a table of `cards` has no columns.
 */
export function table(items, columns, { key, empty, rowClass = () => "", cards = true }) {
  if (items.length === 0) return html`<p class="quiet">${empty}</p>`;
  const row = (item) =>
    html`<tr class=${rowClass(item)}>
      ${Object.entries(columns).map(([heading, cell]) => {
        const content = cell(item) ?? "";
        return html`<td data-label=${heading} ?data-empty=${content === ""}>${content}</td>`;
      })}
    </tr>`;
  return html`<div class="rows">
    <table class=${cards ? "cards" : ""}>
      <thead>
        <tr>
          ${Object.keys(columns).map((heading) => html`<th scope="col">${heading}</th>`)}
        </tr>
      </thead>
      <tbody>
        ${repeat(items, key, row)}
      </tbody>
    </table>
  </div>`;
}

/** The last of `values` as text, after a line of them all. An earlier one never stands in for it. */
export function trend(values, format) {
  if (values.at(-1) == null) return "";
  const known = values.filter((value) => value != null);
  const [top, step] = [Math.max(...known) || 1, 100 / Math.max(1, known.length - 1)];
  const points = known.map((value, n) => [n * step, 100 - (100 * value) / top]).join(" ");
  return html`<span class="figure">
    <svg viewBox="0 0 100 100" preserveAspectRatio="none" aria-hidden="true">
      <polyline points=${points} /></svg
    >${format(values.at(-1))}
  </span>`;
}
