// What needs someone's attention. To add a notice, add a function to one of the two lists.
// It gets the feeds, and returns any number of { title, text, level }. The default level is "error".
import { html } from "./elements.js";
import { duration, list, percent, plural, time, timeBefore, times, workers } from "./format.js";
import { droppedTogether, isStuck } from "./panels/barriers.js";
import { progressBar, slowest } from "./panels/checkpoints.js";
import { reasonOf, standing } from "./panels/copies.js";

/** These say that the page is out of date, so they stay in view however far it is scrolled. */
const OUTAGES = [loading, serverFailure, missingPrimaries, checkpointFailure];
const PROBLEMS = [
  replicaLag,
  missingStandbys,
  emptyServers,
  timerFailure,
  stuckBarriers,
  droppedWorkers,
  activityFailure,
];
const MOST_OF_A_KIND = 3;
const LONG_LAG_SECONDS = 5;

export const outages = (feeds) => notices("outages", OUTAGES, feeds);
export const problems = (feeds) =>
  notices("problems", [resizing, ...(feeds.live.value ? PROBLEMS : [])], feeds);

function notices(id, finders, feeds) {
  const shown = finders.flatMap((find) => {
    const found = find(feeds);
    const rest = found.splice(MOST_OF_A_KIND);
    const more = { ...rest[0], title: `And ${rest.length} more like that.`, text: "" };
    return rest.length ? [...found, more] : found;
  });
  const notice = ({ title, text, level = "error" }) =>
    html`<p class="notice ${level}"><strong role="alert">${title}</strong> ${text}</p>`;
  return html`<div id=${id}>${shown.map(notice)}</div>`;
}

function lastUpdate({ updated }) {
  if (!updated) return "Trying again.";
  return `Last updated at ${time(updated)}, ${duration((new Date() - updated) / 1000)} ago.`;
}

function loading({ checkpointing }) {
  const work = slowest(checkpointing);
  if (work?.action !== "load") return [];
  const title = `Checkpoint ${work.name} is being loaded, and writes wait.`;
  return [{ title, text: progressBar(work), level: "warning" }];
}

function serverFailure({ live, copies }) {
  if (!live.failure) return [];
  const text = html`${live.failure} ${lastUpdate(live)} ${otherCopy(live, copies)}`;
  return [{ title: "This page is not up to date.", text }];
}

/** A page may call only its own server, so it cannot move to the other copy by itself. */
function otherCopy(live, copies) {
  const info = live.value?.info;
  const url = copies.failure && info?.pair && info.copies[info.rank][1 - info.copy];
  return url ? html`Its other copy is at <a href=${url}>${url}</a>.` : "";
}

/** The ranks that have two copies, and what those say is wrong. */
function pairs({ value: ranks = [], failure }) {
  const all = ranks.map((copies, rank) => {
    const said = copies.map((copy, n) => reasonOf(copy) && `Copy ${n}: ${reasonOf(copy)}.`);
    return { rank, copies, reasons: said.filter(Boolean).join(" "), ...standing(copies) };
  });
  return failure ? [] : all.filter(({ copies }) => copies.length > 1);
}

function missingPrimaries({ copies }) {
  return pairs(copies)
    .filter(({ primary }) => !primary)
    .map(({ rank, reasons }) => ({ title: `Rank ${rank} has no primary.`, text: reasons }));
}

function missingStandbys({ copies }) {
  return pairs(copies)
    .filter(({ primary, isInStep }) => primary && !isInStep)
    .map(({ rank, primary, reasons }) => ({
      title: `Rank ${rank} has no standby in step.`,
      text: `If ${primary.url} fails now, training waits for it. ${reasons}`,
      level: "warning",
    }));
}

function checkpointFailure({ live, checkpoints }) {
  if (!checkpoints.failure || live.failure || !live.value) return [];
  if (live.value.isReplica || live.value.isSpare) return [];
  const text = `${checkpoints.failure} Saves may fail too. ${lastUpdate(checkpoints)}`;
  return [{ title: "The checkpoints cannot be listed.", text }];
}

function resizing({ resize }) {
  if (!resize.value?.target || resize.failure) return [];
  const { target, running, left, error } = resize.value;
  const state = !running ? "has stopped" : error ? "is held up" : "is under way";
  const reason = error ? ` The reason: ${error.replace(/\.$/, "")}.` : "";
  const text = `${percent(left)} of the rows have yet to move.${reason}`;
  const title = `A resize to ${plural(target.length, "server")} ${state}.`;
  return [{ title, text, level: running && !error ? "warning" : "error" }];
}

function replicaLag({ live }) {
  if (!live.value.isReplica) return [];
  const { follows, follow_error: error, lag_seconds: lag } = live.value.info;
  const cause = error ? `The latest attempt: ${error.replace(/\.$/, "")}.` : "";
  const level = error ? "error" : "warning";
  if (lag === null) {
    const text = `It refuses reads until it has copied the tables of ${follows}. ${cause}`;
    return [{ title: "This replica has not caught up yet.", text, level }];
  }
  if (lag < LONG_LAG_SECONDS && !error) return [];
  const text = `It serves the weights as of ${timeBefore(live.updated, lag)} (${duration(lag)} ago) or later. ${cause}`;
  return [{ title: "This replica is behind its source.", text, level }];
}

function emptyServers({ live }) {
  return live.value.info.peers.flatMap((url, rank) => {
    const lost = live.value.tables.filter(({ lostOn }) => lostOn.includes(rank));
    if (!lost.length) return [];
    const names = lost.map(({ name }) => name);
    return {
      title: `Server ${rank} has lost its share of ${plural(lost.length, "table")}.`,
      text: `${url} came back without ${list(names, 3)}. Load a checkpoint, or create the tables again to start that share afresh.`,
    };
  });
}

function timerFailure({ checkpointing }) {
  const timer = checkpointing.value?.timer;
  if (!timer?.error) return [];
  const text = `The latest attempt: ${timer.error.replace(/\.$/, "")}. It has failed ${times(timer.failures)} since the server started, and keeps trying.`;
  return [{ title: "Timed checkpoints are failing.", text }];
}

function stuckBarriers({ live }) {
  return live.value.tables.filter(isStuck).map(({ name, stats }) => {
    const { awaited, round, timeouts, waited_seconds: waited } = stats;
    const since = `since ${timeBefore(live.updated, waited)} (${duration(waited)})`;
    const timedOut = timeouts ? `, and has timed out ${times(timeouts)}` : "";
    return {
      title: `Barrier ${name} is waiting for ${workers(awaited)}.`,
      text: `Round ${round} has been held up ${since}${timedOut}. Restart what has stopped, or call leave for it.`,
      level: timeouts ? "error" : "warning",
    };
  });
}

function droppedWorkers({ live }) {
  const inUse = live.value.tables.filter(({ stats }) => stats.dropped && stats.members.length);
  return inUse.flatMap(({ name, stats }) =>
    droppedTogether(stats).map(({ numbers, round, seconds_ago: ago }) => ({
      title: `Barrier ${name} dropped ${workers(numbers)}.`,
      text: `Round ${round} timed out at ${timeBefore(live.updated, ago)}. Training goes on with ${plural(stats.members.length, "worker")} until the rest join again.`,
      level: "warning",
    })),
  );
}

function activityFailure({ live }) {
  const text = live.value.activityError;
  return text ? [{ title: "Rates and norms cannot be read.", text, level: "warning" }] : [];
}
