// The list of tables. To add a column, add a line to FIGURES.
import { alarm, html, nothing, quiet, table, trend } from "../elements.js";
import { bytes, count, percent, real } from "../format.js";
import { update, view } from "../view.js";
import { lostMark } from "./servers.js";

const line = (field, format) => (each) =>
  trend(
    each.samples.map((sample) => sample[field]),
    format,
  );
const ifSparse = (cell) => (each) => (each.config.dim ? cell(each) : "");

/** What is left of a table that has lost a share must not pass for all of it. */
const size = (field, format) => (each) => {
  if ("step" in each.stats || !(field in each.stats)) return "";
  return each.lostOn.length ? alarm(`${format(each.now[field])} left`) : line(field, format)(each);
};

const FIGURES = {
  Rows: size("rows", count),
  Memory: size("bytes", bytes),
  Disk: size("disk_bytes", bytes),
  "Hit rate": line("hit_rate", percent),
  "Pulls/s": line("pulls_rate", count),
  "Pushes/s": line("pushes_rate", count),
  "Ids pulled/s": ifSparse(line("ids_pulled_rate", count)),
  "Ids pushed/s": ifSparse(line("ids_pushed_rate", count)),
  "Gradient norm": line("gradient_norm", real),
  "Weight norm": line("weight_norm", real),
};

// A replica takes no pushes, which would look as if training had stopped.
const OF_A_REPLICA = ["Rows", "Memory", "Pulls/s", "Ids pulled/s"];

const OF_TABLES_ON_DISK = ["Disk", "Hit rate"];
const isOnDisk = ({ stats }) => "disk_bytes" in stats;

// The server lists them by name, and sorting keeps that order among equals.
const ORDERS = { memory: "bytes", name: null, pulls: "pulls_rate", pushes: "pushes_rate" };

function about({ config, stats }, isReplica) {
  const facts = [config.kind, config.dim && `dim ${config.dim}`];
  facts.push(config.dtype !== "float32" && config.dtype, config.keep_keys && "keeps keys");
  facts.push(isOnDisk({ stats }) && "on disk");
  if (!isReplica) facts.push(config.optimizer?.type);
  if ("step" in stats) facts.push(`step ${stats.step}`, `factor ${real(stats.factor)}`);
  return facts.filter(Boolean).join(", ");
}

function nameCell(each, isReplica) {
  const { name, config, now } = each;
  const choose = () => update({ chosen: name, lookUp: undefined });
  const button = html`<button class="link" aria-pressed=${name === view.chosen} @click=${choose}>
    ${name}
  </button>`;
  const refused = html` <span class="mark">${count(now.refused)} refused</span>`;
  return html`${config.dim ? button : name}${lostMark(each)}${now.refused ? refused : nothing}
    <small>${about(each, isReplica)}</small>`;
}

export function tablesPanel({ tables, isReplica }) {
  const all = tables.filter(({ config }) => config.kind !== "barrier");
  const wanted = view.filter.trim().toLowerCase();
  const trouble = ({ lostOn, now }) => (lostOn.length ? 2 : now.refused ? 1 : 0);
  const figure = ({ now }) => now[ORDERS[view.order]] ?? 0;
  const shown = all
    .filter((each) => `${each.name} ${about(each, isReplica)}`.toLowerCase().includes(wanted))
    .sort((a, b) => trouble(b) - trouble(a) || figure(b) - figure(a));
  const unused = all.some(isOnDisk) ? [] : OF_TABLES_ON_DISK;
  const used = Object.keys(FIGURES).filter((heading) => !unused.includes(heading));
  const headings = isReplica ? OF_A_REPLICA : used;
  const columns = { Name: (each) => nameCell(each, isReplica) };
  for (const heading of headings) columns[heading] = FIGURES[heading];
  const orders = Object.keys(ORDERS).filter((order) => !isReplica || order !== "pushes");
  const options = {
    key: ({ name }) => name,
    rowClass: ({ name }) => (name === view.chosen ? "chosen" : ""),
    empty: all.length ? "No table matches the filter." : "There are only barriers.",
  };
  return html`<section id="tables" class="wide">
    <div class="controls">
      <h2>Tables ${quiet(wanted ? `${shown.length} of ${all.length}` : all.length)}</h2>
      <input
        type="search"
        aria-label="Filter"
        placeholder="Filter by name or kind"
        .value=${view.filter}
        @input=${({ target }) => update({ filter: target.value })}
      />
      <select aria-label="Order" @change=${({ target }) => update({ order: target.value })}>
        ${orders.map(
          (order) =>
            html`<option value=${order} ?selected=${order === view.order}>By ${order}</option>`,
        )}
      </select>
    </div>
    ${table(shown, columns, options)}
  </section>`;
}
