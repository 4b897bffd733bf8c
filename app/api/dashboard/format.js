// Numbers, times and lists, as text.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const count = (value) => compact.format(value);
export const real = (value) => String(Number(value.toPrecision(4)));
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
export const times = (number) => (number === 1 ? "once" : `${number} times`);

/** In quotes, and with the characters that would be invisible, or reorder the line, spelled out. */
export function quoted(text) {
  const spelled = (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`;
  return `“${text.replace(/[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu, spelled)}”`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, size)) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return `${Math.floor(seconds / 3600)} h`;
}

export const lagText = (seconds) => (seconds < 10 ? `${seconds.toFixed(1)} s` : duration(seconds));

/** With the date, unless that is today's. */
export function time(date) {
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString();
}

/** The server gives ages, not times, so that the two clocks need not agree. */
export const timeBefore = (date, seconds) => time(new Date(date - 1000 * seconds));

export function list(items, most = 8) {
  const rest = items.length > most ? ` and ${items.length - most} more` : "";
  return items.slice(0, most).join(", ") + rest;
}

export const workers = (numbers) => `worker${numbers.length === 1 ? "" : "s"} ${list(numbers)}`;
