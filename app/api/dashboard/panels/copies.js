// Both copies of each rank: their roles, and whether the standby could take over.
import { alarm, html, nothing, quiet, table } from "../elements.js";
import { plural, time } from "../format.js";

/** `copies` are what a rank's servers say of themselves. One that is silent has an `error`. */
export function standing(copies) {
  // A primary that is cut off may not know yet that it was deposed, but its term is older.
  const [primary] = copies
    .filter(({ role }) => role === "primary")
    .sort((a, b) => b.pair?.term - a.pair?.term);
  const isInStep = !!primary && copies.every(({ pair }) => pair?.in_sync);
  return { primary, isInStep };
}

export const reasonOf = ({ error, pair }) =>
  error ? "it does not answer" : pair?.reason?.replace(/\.$/, "");

function state({ copy, copies, primary, isInStep }) {
  if (copies.length === 1 && !copy.error) return quiet("no standby");
  if (isInStep) return "in step";
  return alarm(reasonOf(copy) ?? (copy === primary ? "alone" : "not in step"));
}

function lag({ copy, primary }) {
  if (copy === primary || copy.error || copy.lag_seconds === null) return "";
  const behind = primary?.pair?.behind;
  const records = behind ? `, ${plural(behind, "record")}` : "";
  return `${copy.lag_seconds.toFixed(2)} s${records}`;
}

function lastFailover({ copy, primary }) {
  const last = copy === primary && copy.pair?.last_failover;
  if (!last) return "";
  const kind = last.planned ? "switchover" : "failover";
  return `${kind} to copy ${last.to} at ${time(new Date(1000 * last.time))}`;
}

export function copiesPanel({ value: ranks, failure }) {
  if (!ranks?.length) return nothing;
  const rows = ranks.flatMap((copies, rank) =>
    copies.map((copy, number) => ({ copy, copies, rank, number, ...standing(copies) })),
  );
  const columns = {
    URL: ({ copy }) => copy.url,
    Rank: ({ rank }) => rank,
    Copy: ({ number }) => number,
    Version: ({ copy }) => copy.version,
    Role: ({ copy }) => copy.role,
    State: state,
    Lag: lag,
    "Last failover": lastFailover,
  };
  return html`<section id="copies" class=${failure ? "stale" : ""}>
    <h2>Standbys</h2>
    ${table(rows, columns, { key: ({ copy }) => copy.url })}
  </section>`;
}
