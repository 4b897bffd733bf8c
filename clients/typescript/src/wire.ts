/** Messages in either encoding. In both directions, arrays are flat typed arrays. */

import { packKeys, unpackKeys } from "./keys.js";

// The fields of a message depend on its operation.
export type Message = Record<string, any>;

/** Values that are sent as rows of this width. */
export class Matrix {
  constructor(
    readonly values: Float32Array,
    readonly width: number,
  ) {}
}

const DTYPES = {
  U64: BigUint64Array,
  I64: BigInt64Array,
  F64: Float64Array,
  F32: Float32Array,
  U32: Uint32Array,
  I32: Int32Array,
  U8: Uint8Array,
  BOOL: Uint8Array,
};
type Dtype = keyof typeof DTYPES;
type Tensor = (typeof DTYPES)[Dtype]["prototype"];
const ALIGNMENT = 64;

const isTensor = (value: unknown): value is Tensor => ArrayBuffer.isView(value);
const entriesOf = (message: Message): Message[] | undefined => message.ops ?? message.results;

export function encodeBinary(message: Message): Uint8Array<ArrayBuffer> {
  const tensors: { name: string; array: Tensor; shape: number[] }[] = [];
  const withoutArrays = (entry: Message, prefix: string): Message => {
    const rest: Message = {};
    const { keys, ...others } = entry;
    for (const [field, value] of Object.entries({ ...others, ...(keys && packKeys(keys)) })) {
      const name = prefix + field;
      if (value instanceof Matrix) {
        const shape = [value.values.length / value.width, value.width];
        tensors.push({ name, array: value.values, shape });
      } else if (isTensor(value)) tensors.push({ name, array: value, shape: [value.length] });
      else rest[field] = value;
    }
    return rest;
  };
  const fields = withoutArrays(message, "");
  fields.ops &&= fields.ops.map((op: Message, n: number) => withoutArrays(op, `${n}.`));

  // Widest first, so that every tensor is aligned.
  tensors.sort((a, b) => b.array.BYTES_PER_ELEMENT - a.array.BYTES_PER_ELEMENT);
  const header: Message = { __metadata__: { fields: toJson(fields) } };
  let size = 0;
  for (const { name, array, shape } of tensors) {
    const dtype = Object.keys(DTYPES).find((each) => array instanceof DTYPES[each as Dtype]);
    if (!dtype) throw new TypeError(`${name} is a ${array.constructor.name}, which has no dtype`);
    header[name] = { dtype, shape, data_offsets: [size, (size += array.byteLength)] };
  }
  const text = new TextEncoder().encode(JSON.stringify(header));
  const start = Math.ceil((8 + text.length) / ALIGNMENT) * ALIGNMENT;
  const document = new Uint8Array(start + size).fill(0x20, 8, start);
  new DataView(document.buffer).setBigUint64(0, BigInt(start - 8), true);
  document.set(text, 8);
  for (const { name, array } of tensors) {
    const bytes = new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
    document.set(bytes, start + header[name].data_offsets[0]);
  }
  return document;
}

export function decodeBinary(document: ArrayBuffer): Message {
  const start = 8 + Number(new DataView(document).getBigUint64(0, true));
  const text = new TextDecoder().decode(document.slice(8, start));
  const { __metadata__: metadata, ...tensors } = JSON.parse(text) as Message;
  const message: Message = JSON.parse(metadata?.fields ?? "{}");
  for (const [name, { dtype, data_offsets: span }] of Object.entries(tensors)) {
    const array = new DTYPES[dtype as Dtype](document.slice(start + span[0], start + span[1]));
    const [number, field] = name.split(".");
    if (field === undefined) message[name] = array;
    else entriesOf(message)![Number(number)][field] = array;
  }
  for (const entry of entriesOf(message) ?? [message]) {
    if (!entry.key_lengths) continue;
    entry.keys = unpackKeys(entry.key_bytes, entry.key_lengths);
    delete entry.key_bytes;
    delete entry.key_lengths;
  }
  return message;
}

export function toJson(message: Message): string {
  return JSON.stringify(message, (field, value) => {
    if (value instanceof Matrix) {
      const { values, width } = value;
      const row = (_: unknown, n: number) => values.subarray(n * width, (n + 1) * width);
      return Array.from({ length: values.length / width }, row);
    }
    if (isTensor(value)) return [...value];
    if (typeof value === "number" && !Number.isFinite(value)) {
      throw new RangeError(`${value} cannot be sent; send finite numbers`);
    }
    return typeof value === "bigint" ? value.toString() : value;
  });
}

/** A JSON reply's ids and weights, as they come in binary. */
export function withTypedArrays(reply: Message): Message {
  for (const result of entriesOf(reply) ?? [reply]) {
    for (const field of ["ids", "deleted"].filter((each) => Array.isArray(result[each]))) {
      result[field] = BigUint64Array.from(result[field] as string[], (id) => BigInt(id));
    }
    if (Array.isArray(result.values) && (result.dtype ?? "float32") === "float32") {
      result.values = Float32Array.from(result.values.flat(Infinity));
    }
  }
  return reply;
}
