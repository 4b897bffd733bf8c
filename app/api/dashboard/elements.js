// Building blocks. Strings only ever become text nodes, so users' text stays text.

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const span = (className, ...children) => element("span", { className }, ...children);
export const link = (text, onclick) => element("button", { className: "link", onclick }, text);
export const bar = (value, max, text) => span("figure", element("progress", { value, max }), text);

export function table(headings, rows, ifEmpty) {
  if (rows.length === 0) return span("quiet", ifEmpty);
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, line("th", headings), ...rows.map((cells) => line("td", cells)));
}

/** The latest of `values` as text, after a line of them all that rises from zero. */
export function trend(values, format) {
  const known = values.filter((value) => value != null);
  if (known.length === 0) return "";
  const svg = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [chart, line, top] = [svg("svg"), svg("polyline"), Math.max(...known) || 1];
  const step = 64 / Math.max(1, known.length - 1);
  line.setAttribute(
    "points",
    known.map((value, n) => [n * step, 20 - (20 * value) / top]).join(" "),
  );
  chart.append(line);
  return span("figure", chart, format(known.at(-1)));
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const count = (value) => compact.format(value);
export const real = (value) => String(Number(value.toPrecision(4)));
export const percent = (share) => `${(100 * share).toFixed(1)}%`;

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, size)) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
