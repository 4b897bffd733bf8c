// What the page reads from the API. Each feed fails and recovers by itself.
import { api, Feed } from "./api.js";

const SAMPLES_KEPT = 120;

/**
 * Gives `info`, `isReplica`, `isSpare`, and `tables`. Each table has `config`, `stats`, `lostOn`,
 * and `samples` ending in `now`.
 */
export const live = new Feed(readLive, { everyMs: 1500, patienceMs: 4000 });

// Listing a bucket is slow, and may cost money.
export const checkpoints = new Feed(async () => (await api("checkpoints")).checkpoints, {
  everyMs: 10_000,
  patienceMs: 15_000,
});

// Apart from `live`, which fails while a large checkpoint is being loaded.
export const checkpointing = new Feed(() => api("checkpointing"), {
  everyMs: 1500,
  patienceMs: 4000,
});

// Apart from `live` too, which fails while a rank has no primary.
export const copies = new Feed(async () => (await api("pair/copies")).ranks, {
  everyMs: 1500,
  patienceMs: 4000,
});

// Also apart, since a resize waits just when a server is down.
export const resize = new Feed(readResize, { everyMs: 1500, patienceMs: 4000 });

async function readResize() {
  const { placement, rank } = await api("info");
  return placement && rank !== null ? api("resize") : undefined;
}

async function readLive(before) {
  const info = await api("info");
  const isReplica = info.role === "replica";
  if (info.rank === null) return { info, isSpare: true, tables: [] };
  // Until it has caught up, a replica refuses every read, and its `info` says why.
  const listing = isReplica && info.lag_seconds === null ? { tables: [] } : await api("tables");
  const tables = listing.tables.map(({ config, stats }) => {
    const lostOn = (stats.servers ?? []).flatMap(({ missing }, rank) => (missing ? [rank] : []));
    return { name: config.name, config, stats, lostOn };
  });
  const trained = tables.filter(({ config, lostOn }) => config.optimizer && !lostOn.length);
  const { activity, activityError } = await readActivity(trained, info.limits.max_batch_ops);
  const history = new Map(before?.tables.map(({ name, samples }) => [name, samples]));
  const seconds = performance.now() / 1000;
  for (const table of tables) {
    const earlier = history.get(table.name) ?? [];
    const { rows, bytes, disk_bytes, hit_rate } = table.stats;
    const now = { seconds, rows, bytes, disk_bytes, hit_rate, ...activity.get(table.name) };
    table.now = { ...now, ...rates(earlier.at(-1), now) };
    // The hot ids are most of a sample, and only the latest are shown.
    table.samples = [...earlier, { ...table.now, hot_ids: undefined }].slice(-SAMPLES_KEPT);
  }
  return { info, isReplica, tables, activityError };
}

async function readActivity(tables, batchSize) {
  const activity = new Map();
  const ops = tables.map(({ name }) => ({ table: name, op: "activity" }));
  try {
    while (ops.length) {
      const some = ops.splice(0, batchSize);
      const { results } = await api("batch", { body: { ops: some } });
      results.forEach((result, n) => activity.set(some[n].table, result));
    }
  } catch (error) {
    if (!error.code) throw error;
    // A table that was dropped since the listing is no fault.
    if (error.code !== "table_not_found") return { activity, activityError: error.message };
  }
  return { activity };
}

/** Each counter's rise per second, as `pulls_rate` and so on. A restart makes a counter fall. */
function rates(before, now) {
  const entries = ["pulls", "pushes", "ids_pulled", "ids_pushed"].map((counter) => {
    const rate = (now[counter] - before?.[counter]) / (now.seconds - before?.seconds);
    return [`${counter}_rate`, rate >= 0 ? rate : undefined];
  });
  return Object.fromEntries(entries);
}
