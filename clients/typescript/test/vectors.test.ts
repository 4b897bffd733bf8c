import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { hashIds } from "../src/index.js";
import { decodeBinary, encodeBinary, Matrix, type Message } from "../src/wire.js";

const vectors = JSON.parse(readFileSync(new URL("../../../vectors.json", import.meta.url), "utf8"));

function messageOf({ fields, tensors }: Message, shaped: boolean): Message {
  const message = structuredClone(fields);
  for (const { name, dtype, shape, values } of tensors) {
    const flat =
      dtype === "F32"
        ? Float32Array.from(values)
        : BigUint64Array.from(values, (id: string) => BigInt(id));
    const array = shaped && shape.length === 2 ? new Matrix(flat as Float32Array, shape[1]) : flat;
    const [number, field] = name.split(".");
    if (field) message.ops[number][field] = array;
    else message[name] = array;
  }
  return message;
}

test("the id hash", () => {
  for (const { key, namespace, id } of vectors.hashes) {
    assert.deepEqual([...hashIds([key], namespace)], [BigInt(id)]);
  }
});

for (const vector of vectors.documents) {
  test(vector.about, () => {
    const encoded = Buffer.from(encodeBinary(messageOf(vector, true)));
    assert.equal(encoded.toString("hex"), vector.aligned);
    for (const hex of [vector.aligned, vector.reference]) {
      const document = Uint8Array.from(Buffer.from(hex, "hex")).buffer;
      assert.deepEqual(decodeBinary(document), messageOf(vector, false));
    }
  });
}
