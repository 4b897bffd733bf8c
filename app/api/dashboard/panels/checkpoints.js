// The newest checkpoints, and the one being saved or loaded.
import { alarm, bar, html, nothing, quiet, table } from "../elements.js";
import { bytes, duration, list, time } from "../format.js";

const SHOWN = 20;
const COLUMNS = {
  Name: ({ name, pinned }) => (pinned ? html`${name} ${quiet("pinned")}` : name),
  Saved: ({ created }) => created && time(new Date(created)),
  Kind: ({ base, error }) => (error ? alarm(error) : base ? `delta on ${base}` : "full"),
  Tables: ({ selection, error }) => (error ? "" : selection ? list(selection, 3) : "all"),
  Size: ({ bytes: size, error }) => (error ? "" : bytes(size)),
  Meta: ({ meta }) => (meta == null ? "" : JSON.stringify(meta).slice(0, 200)),
};

const DOING = { save: "Saving", load: "Loading", verify: "Verifying" };

/** Of the servers that are at work on a checkpoint, the one that has got least far. */
export function slowest({ value, failure }) {
  const share = (work) => work.bytes_done / (work.bytes_total || 1);
  return failure ? undefined : value?.running.toSorted((a, b) => share(a) - share(b))[0];
}

export function progressBar({ stage, bytes_done: done, bytes_total: total, seconds }) {
  const after = `after ${duration(seconds)}`;
  return total ? bar(done, total, `${stage}, ${bytes(done)} ${after}`) : `${stage}, ${after}`;
}

export function checkpointsPanel({ value, failure }, checkpointing) {
  const work = slowest(checkpointing);
  const newest = (value ?? []).slice(-SHOWN).reverse();
  const empty = failure ? "Unknown." : value ? "There are none." : "Loading…";
  return html`<section id="checkpoints" class="wide ${failure ? "stale" : ""}">
    <h2>Checkpoints ${value?.length > SHOWN ? quiet(`newest ${SHOWN} of ${value.length}`) : ""}</h2>
    ${work ? html`<p>${DOING[work.action]} ${work.name}: ${progressBar(work)}</p>` : nothing}
    ${table(newest, COLUMNS, { key: ({ name }) => name, empty })}
  </section>`;
}
