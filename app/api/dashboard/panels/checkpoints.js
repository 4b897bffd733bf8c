// The newest checkpoints.
import { alarm, html, quiet, table } from "../elements.js";
import { bytes, time } from "../format.js";

const SHOWN = 20;
const COLUMNS = {
  Name: ({ name }) => name,
  Saved: ({ created }) => created && time(new Date(created)),
  Kind: ({ base, error }) => (error ? alarm(error) : base ? `delta on ${base}` : "full"),
  Size: ({ bytes: size, error }) => (error ? "" : bytes(size)),
  Meta: ({ meta }) => (meta == null ? "" : JSON.stringify(meta).slice(0, 200)),
};

export function checkpointsPanel({ value, failure }) {
  const newest = (value ?? []).slice(-SHOWN).reverse();
  const empty = failure ? "Unknown." : value ? "There are none." : "Loading…";
  return html`<section id="checkpoints" class="wide ${failure ? "stale" : ""}">
    <h2>Checkpoints ${value?.length > SHOWN ? quiet(`newest ${SHOWN} of ${value.length}`) : ""}</h2>
    ${table(newest, COLUMNS, { key: ({ name }) => name, empty })}
  </section>`;
}
