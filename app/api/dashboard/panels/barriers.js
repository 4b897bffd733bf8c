// Each barrier's round, and who is holding it up.
import { alarm, bar, html, quiet, table } from "../elements.js";
import { duration, timeBefore, workers } from "../format.js";
import { lostMark } from "./servers.js";

const LONG_WAIT_SECONDS = 10;

export const isStuck = ({ stats }) =>
  stats.waited_seconds > 0 && (stats.timeouts > 0 || stats.waited_seconds > LONG_WAIT_SECONDS);

/** The dropped workers, in one group for each round, the latest first. */
export function droppedTogether({ dropped = [] }) {
  return [...Map.groupBy(dropped, ({ round }) => round).values()]
    .map((group) => ({ ...group[0], numbers: group.map(({ worker }) => worker) }))
    .sort((a, b) => b.round - a.round);
}

export function barriersPanel({ value: { tables }, updated }) {
  const isTroubled = (each) => isStuck(each) || each.lostOn.length > 0 || !!each.stats.dropped;
  const barriers = tables
    .filter(({ config }) => config.kind === "barrier")
    .sort((a, b) => isTroubled(b) - isTroubled(a));
  const columns = {
    Name: (barrier) => html`${barrier.name}${lostMark(barrier)}`,
    Round: ({ stats }) => stats.round,
    Arrived: ({ stats: { members, awaited } }) => {
      const arrived = members.length - awaited.length;
      return bar(arrived, members.length || 1, `${arrived} of ${members.length}`);
    },
    "Waiting for": (barrier) => {
      const { awaited, waited_seconds: waited } = barrier.stats;
      if (!waited) return quiet("no one");
      const text = `${workers(awaited)}, for ${duration(waited)}`;
      return isStuck(barrier) ? alarm(text) : text;
    },
    Dropped: ({ stats }) =>
      droppedTogether(stats)
        .map((each) => `${workers(each.numbers)} at ${timeBefore(updated, each.seconds_ago)}`)
        .join("; "),
  };
  return html`<section id="barriers">
    <h2>Barriers</h2>
    ${table(barriers, columns, { key: ({ name }) => name, empty: "There are none." })}
  </section>`;
}
