// Puts the page together, and starts polling.
import { html, nothing } from "./elements.js";
import * as feeds from "./feeds.js";
import { lagText, time } from "./format.js";
import { outages, problems } from "./notices.js";
import { barriersPanel } from "./panels/barriers.js";
import { checkpointsPanel } from "./panels/checkpoints.js";
import { copiesPanel } from "./panels/copies.js";
import { hotIdsPanel, lookUpPanel } from "./panels/rows.js";
import { serversPanel } from "./panels/servers.js";
import { emptyReplicaPanel, firstStepPanel, signInPanel, sparePanel } from "./panels/start.js";
import { tablesPanel } from "./panels/tables.js";
import { refresh, show, view } from "./view.js";

const { live, checkpoints, checkpointing, copies, resize } = feeds;

function page() {
  // The copies are apart from the panels, since they matter most when no tables can be read.
  const content = () => [
    outages(feeds),
    problems(feeds),
    live.value ? panels() : nothing,
    copiesPanel(copies),
  ];
  return html`<header>
      <h1>paramserver</h1>
      <span class="quiet">${live.value ? about(live.value.info) : nothing}</span>
      <a href="docs">API</a>
    </header>
    ${live.needsToken ? signInPanel(poll) : content()}`;
}

function about({ version, durable, role, follows, lag_seconds: lag }) {
  const storage = durable ? "with a data directory" : "in memory only";
  const behind = lag === null ? "catching up" : `up to ${lagText(lag)} behind`;
  const what =
    role === "replica" ? `read-only replica of ${follows}, ${behind}` : `${role}, ${storage}`;
  return `${version}, ${what}. Updated at ${time(live.updated)}`;
}

function panels() {
  const { tables, isReplica, isSpare } = live.value;
  if (isSpare) return sparePanel();
  const chosen = chosenTable(tables);
  const ifPrimary = (panel) => (isReplica ? nothing : panel);
  return html`<main class=${live.failure ? "stale" : ""}>
    ${tables.length ? tablesPanel(live.value) : isReplica ? emptyReplicaPanel() : firstStepPanel()}
    ${chosen ? [hotIdsPanel(chosen), lookUpPanel(chosen)] : nothing}
    ${ifPrimary(barriersPanel(live))} ${serversPanel(live.value)}
    ${ifPrimary(checkpointsPanel(checkpoints, checkpointing))}
  </main>`;
}

/** The viewer's choice for as long as it exists, and otherwise the largest sparse table. */
function chosenTable(tables) {
  const sparse = tables.filter(({ config }) => config.dim);
  const chosen =
    sparse.find(({ name }) => name === view.chosen) ??
    sparse.sort((a, b) => b.stats.bytes - a.stats.bytes)[0];
  if (chosen?.name !== view.chosen) [view.chosen, view.lookUp] = [chosen?.name, undefined];
  return chosen;
}

function poll() {
  let wasFailing = false;
  live.poll(() => {
    // The checkpoints are seldom read, and their error may only have been the server's.
    if (wasFailing && !live.error) checkpoints.poll(refresh);
    wasFailing = !!live.error;
    refresh();
  });
  checkpoints.poll(refresh);
  copies.poll(refresh);
  resize.poll(refresh);
  let wasRunning = false;
  checkpointing.poll(() => {
    const isRunning = !!checkpointing.value?.running.length;
    if (wasRunning && !isRunning) checkpoints.poll(refresh);
    wasRunning = isRunning;
    refresh();
  });
}

show(page);
poll();
