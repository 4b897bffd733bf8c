// Each server's share of the memory, and whether it has lost its tables.
import { bar, html, table } from "../elements.js";
import { bytes, list, percent, plural } from "../format.js";

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mark = (text) => html` <span class="mark">${text}</span>`;

export const lostMark = ({ lostOn }) =>
  lostOn.length ? mark(`lost on server ${list(lostOn)}`) : "";

export function serversPanel({ tables, info: { copies, limits } }) {
  const servers = (copies.length ? copies : [[location.origin]]).map((urls, rank) => ({
    urls: urls.map((url, copy) => html`${copy ? html`<br />` : ""}${url}`),
    rank,
    size: sum(tables.map(({ stats }) => (stats.servers?.[rank] ?? stats).bytes ?? 0)),
    lost: tables.filter(({ lostOn }) => lostOn.includes(rank)).length,
  }));
  const total = sum(servers.map(({ size }) => size));
  const columns = {
    URL: ({ urls, lost }) => html`${urls}${lost ? mark(`lost ${plural(lost, "table")}`) : ""}`,
    Rank: ({ rank }) => rank,
    Share: ({ size }) => percent(total ? size / total : 0),
    Memory: ({ size }) =>
      bar(size, limits.max_memory, `${bytes(size)} of ${bytes(limits.max_memory)}`),
  };
  return html`<section id="servers">
    <h2>Servers</h2>
    ${table(servers, columns, { key: ({ rank }) => rank })}
  </section>`;
}
