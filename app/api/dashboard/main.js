// Polls the API, keeps a few minutes of its answers, and fills the panels.
import { span } from "./elements.js";
import * as panels from "./panels.js";

const POLL_MS = 1500;
const SAMPLES_KEPT = 120;
const CHECKPOINTS_EVERY_MS = 10_000; // Listing a bucket is slow, and may cost money.

const byId = (id) => document.getElementById(id);
const history = new Map(); // by table
let [descriptions, chosen, checkpointsDue] = [[], undefined, 0];

async function api(path, body) {
  const headers = { "Content-Type": "application/json" };
  // A header takes bytes, so spell the token's UTF-8 out.
  const token = String.fromCharCode(...new TextEncoder().encode(sessionStorage.token ?? ""));
  if (token) headers.Authorization = `Bearer ${token}`;
  const response = await fetch(`v1/${path}`, {
    method: body ? "POST" : "GET",
    headers,
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(10_000),
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.detail), { status: response.status });
  return answer;
}

/** Leaves a panel alone while someone is selecting its text, and keeps the keyboard's place. */
function fill(id, content) {
  const [panel, selection, focused] = [byId(id), getSelection(), document.activeElement];
  if (!selection.isCollapsed && panel.contains(selection.anchorNode)) return;
  const label = panel.contains(focused) && focused.textContent;
  panel.replaceChildren(content);
  [...panel.querySelectorAll("button")].find((each) => each.textContent === label)?.focus();
}

async function sample(info) {
  const { tables } = await api("tables");
  const whole = tables.filter(({ stats }) => !stats.servers?.some((share) => share.missing));
  const ops = whole
    .filter(({ config }) => config.optimizer)
    .map(({ config }) => ({ table: config.name, op: "activity" }));
  const activity = new Map();
  while (ops.length) {
    const some = ops.splice(0, info.limits.max_batch_ops);
    (await api("batch", { ops: some })).results.forEach((result, n) =>
      activity.set(some[n].table, result),
    );
  }
  const [before, seconds] = [new Map(history), performance.now() / 1000];
  history.clear();
  for (const { config, stats } of (descriptions = tables)) {
    const now = { seconds, ...stats, ...activity.get(config.name) };
    history.set(config.name, [...(before.get(config.name) ?? []), now].slice(-SAMPLES_KEPT));
  }
}

function showTables() {
  const sparse = descriptions
    .filter(({ config }) => config.dim)
    .sort((a, b) => b.stats.bytes - a.stats.bytes);
  if (!sparse.some(({ config }) => config.name === chosen)) chosen = sparse[0]?.config.name;
  fill("tables", panels.tables(descriptions, history, chosen, choose));
  fill("chosen", chosen ?? "a sparse table");
  fill("hot", panels.hotIds(history.get(chosen)?.at(-1).hot_ids ?? [], lookUp));
}

function choose(name) {
  chosen = name;
  fill("row", "");
  showTables();
}

async function lookUp(id) {
  byId("look-up").elements.id.value = id;
  try {
    if (!chosen) throw new Error("There is no sparse table.");
    fill("row", panels.row(await api(`tables/${chosen}/inspect`, { ids: [id.trim()] })));
  } catch (error) {
    fill("row", span("alarm", error.message));
  }
}

async function refresh() {
  const info = await api("info");
  await sample(info);
  fill("about", `${info.version}, ${info.durable ? "with a data directory" : "in memory only"}`);
  showTables();
  fill("barriers", panels.barriers(descriptions));
  fill("servers", panels.servers(descriptions, info));
  document.querySelector("main").hidden = false;
  if (performance.now() >= checkpointsDue) {
    checkpointsDue = performance.now() + CHECKPOINTS_EVERY_MS;
    fill("checkpoints", panels.checkpoints((await api("checkpoints")).checkpoints));
  }
}

async function poll() {
  const error = await refresh().catch((caught) => caught);
  const needsToken = error?.status === 401;
  byId("sign-in").hidden = !needsToken;
  byId("problem").hidden = !error || (needsToken && !sessionStorage.token);
  fill("problem", needsToken ? "That token is wrong." : `Not up to date: ${error?.message}`);
  if (!needsToken) setTimeout(poll, POLL_MS);
}

function onSubmit(id, act) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    act(event.target.elements);
  };
}

onSubmit("look-up", ({ id }) => lookUp(id.value));
onSubmit("sign-in", ({ token }) => {
  [sessionStorage.token, token.value] = [token.value.trim(), ""];
  poll();
});
poll();
