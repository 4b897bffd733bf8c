import xxhash from "xxhash-wasm";

const { h64 } = await xxhash();

/** Ids for text keys: the same as Python's `hash_ids`. */
export function hashIds(keys: Iterable<string>, namespace = ""): BigUint64Array {
  const seed = namespace ? h64(namespace) : 0n;
  return BigUint64Array.from(typeof keys === "string" ? [keys] : keys, (key) => h64(key, seed));
}

export function asIds(ids: ArrayLike<bigint | number>): BigUint64Array {
  if (ids instanceof BigUint64Array) return ids;
  return BigUint64Array.from(ids, (id) => {
    if (typeof id !== "bigint" && !Number.isSafeInteger(id)) {
      throw new RangeError(`${id} is not an exact integer; use a BigInt, or { keys } for text`);
    }
    if (id < -(2n ** 63n) || id >= 2n ** 64n) throw new RangeError(`${id} does not fit in 64 bits`);
    return BigInt(id);
  });
}
