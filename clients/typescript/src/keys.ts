/** Text keys in the binary encoding: their UTF-8 end to end, and the length of each. */

/** A row that was only ever named by id has null. */
export type Keys = (string | null)[];

const NULL = -1;
const encoder = new TextEncoder();
// By default a decoder drops a byte order mark, and a key may start with one.
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

export function packKeys(keys: Keys): { key_bytes: Uint8Array; key_lengths: Int32Array } {
  if (!Array.isArray(keys)) throw new TypeError("keys must be an array of strings");
  const parts = Array.from(keys, (key, n) => (key === null ? null : utf8(key, n)));
  const bytes = new Uint8Array(parts.reduce((size, part) => size + (part?.length ?? 0), 0));
  let end = 0;
  for (const part of parts) {
    if (part) bytes.set(part, end);
    end += part?.length ?? 0;
  }
  return { key_bytes: bytes, key_lengths: Int32Array.from(parts, (part) => part?.length ?? NULL) };
}

export function unpackKeys(bytes: Uint8Array, lengths: Int32Array): Keys {
  let end = 0;
  const next = (length: number) => decoder.decode(bytes.subarray(end, (end += length)));
  return Array.from(lengths, (length) => (length === NULL ? null : next(length)));
}

/** An encoder takes any value, and replaces a lone surrogate, so two keys could become one. */
function utf8(key: unknown, position: number): Uint8Array {
  if (typeof key !== "string") throw new TypeError(`key ${position} is not a string`);
  if (/\p{Cs}/u.test(key)) throw new RangeError(`key ${position} has a lone surrogate`);
  return encoder.encode(key);
}
