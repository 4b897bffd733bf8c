// The chosen sparse table's hot ids, and one of its rows.
import { api } from "../api.js";
import { alarm, bar, html, nothing, onSubmit, quiet, table } from "../elements.js";
import { percent, quoted, real, time } from "../format.js";
import { update, view } from "../view.js";

const LABELS = { values: "weights", age: "age, in writes to the table", unseen: "age, in shrinks" };

/** `asked` has a `table`, and an `id` or else a `key` and its `namespace`. */
async function lookUp(asked) {
  update({ lookUp: asked });
  const outcome = await read(asked).catch((error) => ({ error: error.message }));
  // A slow answer must not replace that to a later question.
  if (view.lookUp === asked) update({ lookUp: { ...asked, ...outcome, at: new Date() } });
}

async function read({ table, id, key, namespace }) {
  if (key !== undefined) {
    ({ id } = await api(`hash?${new URLSearchParams({ key, namespace })}`));
  } else if (!/^-?\d+$/.test(id)) {
    throw new Error("An id is a whole number. For text, choose “Text key”.");
  }
  const body = { ids: [id] };
  return { id, row: await api(`tables/${encodeURIComponent(table)}/inspect`, { body }) };
}

export function hotIdsPanel({ name, now: { hot_ids: hot } }) {
  const columns = {
    Id: ({ id }) =>
      html`<button class="link" @click=${() => lookUp({ table: name, id })}>${id}</button>`,
    "Share of recent traffic": ({ share }) => bar(share, hot[0].share, percent(share)),
  };
  const empty = hot ? "No id stands out." : "Unknown.";
  return html`<section id="hot">
    <h2>Hot ids in ${name}</h2>
    ${table(hot ?? [], columns, { key: ({ id }) => id, empty, cards: false })}
  </section>`;
}

export function lookUpPanel({ name: table, config }) {
  const isText = view.lookUpBy === "key";
  const submit = ({ wanted, namespace }) =>
    lookUp(
      isText
        ? { table, key: wanted.value, namespace: namespace.value || (config.namespace ?? "") }
        : { table, id: wanted.value.trim() },
    );
  return html`<section>
    <h2>Look up a row of ${table}</h2>
    <form class="controls" autocapitalize="off" spellcheck="false" @submit=${onSubmit(submit)}>
      <select aria-label="Look up by" @change=${({ target }) => update({ lookUpBy: target.value })}>
        <option value="id">Id</option>
        <option value="key" ?selected=${isText}>Text key</option>
      </select>
      <input
        name="wanted"
        aria-label=${isText ? "Key" : "Id"}
        placeholder=${isText ? "key" : "id"}
        required
      />
      <input
        name="namespace"
        aria-label="Namespace"
        placeholder=${config.namespace ? `namespace: ${config.namespace}` : "namespace, if any"}
        ?hidden=${!isText}
      />
      <button>Look up</button>
    </form>
    <div id="row">${view.lookUp ? answer(view.lookUp) : nothing}</div>
  </section>`;
}

function answer({ table, id, key, namespace, at, error, row }) {
  const hashed = `${namespace ? ` in namespace ${quoted(namespace)}` : ""}${id ? `, id ${id},` : ""}`;
  const subject = key === undefined ? `Id ${id}` : `Key ${quoted(key)}${hashed}`;
  return html`<p class="quiet">${subject} in ${table}${at ? `, as of ${time(at)}` : "…"}</p>
    ${error ? alarm(error) : row ? fields(row) : nothing}`;
}

function fields({ ids, epoch, keys, ...found }) {
  if (!ids.length) return "It has no row: it was never pushed, is not admitted yet, or is gone.";
  const number = (value) => (Number.isInteger(value) ? value : real(value));
  const field = ([name, [value]]) =>
    html`<dt>${LABELS[name] ?? name.replace("state_", "optimizer: ")}</dt>
      <dd>${[value].flat().map(number).join(", ")}</dd>`;
  const place = ([name]) => (name === "values" ? 0 : name.startsWith("state_") ? 1 : 2);
  const entries = Object.entries(found).sort((a, b) => place(a) - place(b));
  const shown = (text) => (text === null ? quiet("none: it was only named by id") : quoted(text));
  const key =
    keys &&
    html`<dt>key</dt>
      <dd class="key">${shown(keys[0])}</dd>`;
  return html`<dl>${key}${entries.map(field)}</dl>`;
}
