// What each panel shows, given what the API said.
import { bar, bytes, count, link, percent, real, span, table, trend } from "./elements.js";

const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Per second, between each sample and the one before. A restart makes a counter fall. */
function rates(samples, of) {
  return samples.slice(1).map((now, n) => {
    const rate = (of(now) - of(samples[n])) / (now.seconds - samples[n].seconds);
    return rate >= 0 ? rate : null;
  });
}

export function tables(descriptions, history, chosen, choose) {
  const largestFirst = descriptions
    .filter(({ config }) => config.kind !== "barrier")
    .sort((a, b) => b.stats.bytes - a.stats.bytes);
  const rows = largestFirst.map(({ config, stats }) => {
    const samples = history.get(config.name);
    const line = (field, format) =>
      trend(
        samples.map((sample) => sample[field]),
        format,
      );
    const name = config.dim ? link(config.name, () => choose(config.name)) : config.name;
    if (config.dim) name.ariaPressed = config.name === chosen;
    const facts = [config.kind, config.dim && `dim ${config.dim}`, config.optimizer?.type];
    if ("step" in stats) facts.push(`step ${stats.step}`, `factor ${real(stats.factor)}`);
    const refused = samples.at(-1).refused;
    return [
      name,
      span("quiet", facts.filter(Boolean).join(", ")),
      "step" in stats ? "" : line("rows", count),
      "step" in stats ? "" : line("bytes", bytes),
      trend(
        rates(samples, (sample) => sample.pushes),
        count,
      ),
      config.dim
        ? trend(
            rates(samples, (sample) => sample.ids_pulled + sample.ids_pushed),
            count,
          )
        : "",
      line("gradient_norm", real),
      line("weight_norm", real),
      refused ? span("alarm", count(refused)) : "",
    ];
  });
  const headings = [
    "Name",
    "Kind",
    "Rows",
    "Memory",
    "Pushes/s",
    "Ids/s",
    "Gradient norm",
    "Weight norm",
    "Refused",
  ];
  return table(headings, rows, "There are no tables yet.");
}

export function hotIds(hot, lookUp) {
  const rows = hot.map(({ id, share }) => [
    link(id, () => lookUp(id)),
    bar(share, hot[0].share, percent(share)),
  ]);
  return table(["Id", "Share of recent pulls and pushes"], rows, "No id stands out.");
}

const LABELS = { values: "weights", age: "age, in writes to the table", unseen: "age, in shrinks" };

export function row({ ids, epoch, ...fields }) {
  const rows = Object.entries(ids.length ? fields : {}).map(([name, [value]]) => [
    LABELS[name] ?? name.replace("state_", "optimizer: "),
    span(
      "text",
      [value]
        .flat()
        .map((each) => (Number.isInteger(each) ? each : real(each)))
        .join(", "),
    ),
  ]);
  if (ids.length && !fields.count) rows.push(["count", span("quiet", "kept only with admission")]);
  return table(
    ["Id", ids[0]],
    rows,
    "It has no row: it was never pushed, is not admitted yet, or is gone.",
  );
}

export function barriers(descriptions) {
  const rows = descriptions
    .filter(({ config }) => config.kind === "barrier")
    .map(({ config, stats: { round, members, awaited, waited_seconds: waited } }) => {
      const names = awaited.slice(0, 20).join(", ") + (awaited.length > 20 ? ", …" : "");
      const late = `${awaited.length > 1 ? "workers" : "worker"} ${names}, for ${waited.toFixed(0)} s of ${config.timeout}`;
      const arrived = members.length - awaited.length;
      const status = waited ? span(waited > 1 ? "alarm" : "", late) : span("quiet", "no one");
      return [
        config.name,
        round,
        bar(arrived, members.length || 1, `${arrived} of ${members.length}`),
        status,
      ];
    });
  return table(["Name", "Round", "Arrived", "Waiting for"], rows, "There are none.");
}

export function servers(descriptions, { peers, limits }) {
  const total = sum(descriptions.map(({ stats }) => stats.bytes));
  const rows = (peers.length ? peers : [location.origin]).map((url, rank) => {
    const shares = descriptions.map(({ stats }) => stats.servers?.[rank] ?? stats);
    const size = sum(shares.map((share) => share.bytes ?? 0));
    const lacks = shares.some((share) => share.missing);
    return [
      rank,
      lacks ? span("alarm", `${url} lacks tables`) : url,
      percent(total ? size / total : 0),
      bar(size, limits.max_memory, `${bytes(size)} of ${bytes(limits.max_memory)}`),
    ];
  });
  return table(["Rank", "URL", "Share", "Memory"], rows);
}

export function checkpoints(listed) {
  const rows = listed
    .slice(-20)
    .reverse()
    .map(({ name, created, base, bytes: size, meta, error }) =>
      error
        ? [name, "", span("alarm", error), "", ""]
        : [
            name,
            new Date(created).toLocaleString(),
            base ? `delta on ${base}` : "full",
            bytes(size),
            span("text", meta === null ? "" : JSON.stringify(meta).slice(0, 200)),
          ],
    );
  return table(["Name", "Saved", "Kind", "Size", "Meta"], rows, "There are none.");
}
