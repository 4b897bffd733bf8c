/** Against the real server at PARAMSERVER_URL, which tests/client/test_other_clients.py starts. */
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { test } from "node:test";

import { Client, hashIds, ParamServerError, type Message, type Options } from "../src/index.js";

const url = process.env.PARAMSERVER_URL ?? assert.fail("set PARAMSERVER_URL to a running server");
const token = process.env.PARAMSERVER_TOKEN;
const counter = { optimizer: { type: "sum" }, initializer: { type: "constant", value: 0 } };
const unique = () => `ts-${crypto.randomUUID()}`;

for (const encoding of ["binary", "json"] as const) {
  const client = new Client(url, { encoding, token });

  test(`${encoding}: rows, bags and changes, with ids past 2^53`, async () => {
    const table = await client.sparseTable(unique(), { dim: 2, ...counter });
    const ids = [2n ** 64n - 1n, 2n ** 53n + 1n, hashIds("apple")[0]];
    await table.push([-1, ...ids], [1, 2, 3, 4, 5, 6, 0.1, 8]);
    assert.deepEqual(await table.pull(ids), Float32Array.of(4, 6, 5, 6, 0.1, 8));
    assert.deepEqual([...(await table.pull([2n ** 53n]))], [0, 0]);
    const bags = { offsets: [0, 2, 2], weights: [1, 2] };
    assert.deepEqual([...(await table.pull(ids.slice(0, 2), bags))], [14, 18, 0, 0]);
    assert.equal(await table.assign([1], [1, 1], { if_unset: true }), false);
    assert.deepEqual((await table.changes()).ids.sort(), BigUint64Array.from(ids).sort());
    assert.equal((await table.pull([])).length, 0);
  });

  test(`${encoding}: text keys, in a table of narrow rows`, async () => {
    const config = { dim: 1, dtype: "bfloat16", keep_keys: true, namespace: "shop", ...counter };
    const { name } = await client.sparseTable(unique(), config);
    const table = await client.openSparse(name);
    await assert.rejects(client.openDense(name), /is a sparse table/);
    const keys = ["123", '\ufeffa "b"\n', "🍐"];
    for (const bad of ["\ud83c", 7, null, "x".repeat(1025)]) {
      await assert.rejects(table.push({ keys: [bad as string] }, [1]));
    }
    await table.push({ keys }, [1, 2, 3]);
    await table.assign({ keys: ["third"] }, [1 / 3]);
    await table.push([123], [4]);
    assert.deepEqual([...(await table.pull(hashIds(keys, "shop")))], [1, 2, 3]);
    const [, bags] = await client.batch(
      table.pushCall({ keys: ["🍐"] }, [2]),
      table.pullCall({ keys }, { offsets: [0, 1, 3] }),
    );
    assert.deepEqual([...bags], [1, 7]);
    const third = await table.inspect({ keys: ["absent", "third"] });
    assert.deepEqual(third.keys, ["third"]);
    assert.ok([170 / 512, 171 / 512].includes(third.values[0]));
    assert.equal((await table.delete({ keys: ["third"] })).deleted, 1);

    const expected = new Map([
      [keys[0], 1],
      [keys[1], 2],
      [keys[2], 5],
      [null, 4],
    ]);
    const scanned = new Map();
    for (let page = await table.scan(undefined, 3); ; page = await table.scan(page.cursor, 3)) {
      page.keys!.forEach((key, n) => scanned.set(key, page.values[n]));
      if (page.cursor === null) break;
    }
    assert.deepEqual(scanned, expected);
    const changes = await table.changes();
    assert.deepEqual(new Map(changes.keys!.map((key, n) => [key, changes.values[n]])), expected);
  });

  test(`${encoding}: a batch, and a sync round`, async () => {
    const barrier = unique();
    await client.create({ name: barrier, kind: "barrier", workers: 2 });
    const sync = { mode: "sync", barrier, ...counter };
    const rows = await client.sparseTable(unique(), { dim: 1, ...sync });
    const tower = await client.denseTable(unique(), { size: 2, ...sync });
    const work = async (worker: number) => {
      const step = { worker, round: 0 };
      await client.batch(
        rows.pushCall([7], [2 + 4 * worker], step),
        tower.pushCall([2, worker], step),
      );
      return (await client.run({ table: barrier, op: "barrier", fields: step }, 600)).workers;
    };
    assert.deepEqual(await Promise.all([work(0), work(1)]), [
      [0, 1],
      [0, 1],
    ]);
    const [row, weights] = await client.batch(rows.pullCall([7]), tower.pullCall());
    assert.deepEqual([...row, ...weights], [4, 2, 0.5]);
  });

  test(`${encoding}: errors`, async () => {
    const table = await client.sparseTable(unique(), { dim: 2, ...counter });
    await assert.rejects(table.push([1, 2], [1, 2]), { status: 422, code: "invalid_input" });
    await assert.rejects(table.push([1], [1, NaN]), /finite/);
    await assert.rejects(table.push([1], [1, 2, 3]), /rows of 2/);
    await assert.rejects(table.pull([2 ** 53]), /BigInt/);
    await assert.rejects(table.pull([2n ** 64n]), /64 bits/);
    await assert.rejects(client.describe("absent"), ParamServerError);
    assert.equal((await client.describe(table.name)).stats.version, 0);
  });
}

test("pushes whose replies are lost count once, also when they overlap", async () => {
  const seen = new Set<string | null>();
  const lossy: typeof fetch = async (target, init) => {
    const [response, key] = [
      await fetch(target, init),
      new Headers(init?.headers).get("idempotency-key"),
    ];
    if (seen.has(key)) return response;
    seen.add(key);
    throw new TypeError("fetch failed");
  };
  const client = new Client(url, { token, fetch: lossy });
  const table = await client.denseTable(unique(), { size: 1, ...counter });
  await Promise.all(Array.from({ length: 20 }, () => table.push([1])));
  assert.deepEqual([...(await table.pull())], [20]);
});

test("a server that never answers is named at the deadline", async () => {
  const client = new Client(url, { timeout: 0.1, fetch: () => Promise.reject(new Error("down")) });
  await assert.rejects(client.describe("any"), { message: new RegExp(`${url}.*down`) });
});

const counted = (options: Options) =>
  new Client(url, { token, ...options }).denseTable(unique(), { size: 1, ...counter });
const failure = (call: Promise<unknown>): Promise<ParamServerError> =>
  call.then(
    () => assert.fail("it succeeded"),
    (error) => error,
  );
const problem = (fields: Message) =>
  new Response(JSON.stringify({ detail: "refused", ...fields }), {
    status: fields.status,
    headers: { "content-type": "application/problem+json" },
  });

test("a type may have a charset", async () => {
  const table = await counted({
    fetch: async (target, init) => {
      const response = await fetch(target, init);
      const headers = { "content-type": `${response.headers.get("content-type")}; charset=utf-8` };
      return new Response(await response.arrayBuffer(), { status: response.status, headers });
    },
  });
  await table.push([3]);
  assert.deepEqual([...(await table.pull())], [3]);
  await assert.rejects(table.push([1, 2]), { code: "invalid_input" });
});

test("a redirect is named, unless it keeps the method", async (context) => {
  const location = `${url}/v1/tables`; // A GET of it would succeed.
  const proxy = createServer((request, response) =>
    response.writeHead(Number(request.url!.split("/")[1]), { location, connection: "close" }).end(),
  );
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  context.after(() => proxy.close());
  for (const status of [301, 302, 303]) {
    const client = new Client(
      `http://127.0.0.1:${(proxy.address() as AddressInfo).port}/${status}`,
    );
    const error = await failure(client.create({ name: unique(), kind: "tensor" }));
    assert.deepEqual([error.status, error.finish], [status, undefined]);
    assert.ok(error.message.includes(location), error.message);
  }
  const moved = new Client(`http://127.0.0.1:${(proxy.address() as AddressInfo).port}/307`);
  assert.equal((await moved.create({ name: unique(), kind: "tensor" })).created, true);
});

for (const arrives of [true, false]) {
  test(`a write that timed out is finished once, after later ones (arrived: ${arrives})`, async () => {
    let isDown = false;
    const table = await counted({
      timeout: 2,
      fetch: async (target, init) => {
        if (!isDown) return fetch(target, init);
        if (arrives) await (await fetch(target, init)).arrayBuffer();
        return new Response("", { status: 504, headers: { "retry-after": "9" } });
      },
    });
    const grads = Float32Array.of(1);
    isDown = true;
    const again = await failure((await failure(table.push(grads))).finish!());
    [isDown, grads[0]] = [false, 10];
    await table.push(grads);
    assert.equal((await again.finish!()).replayed, arrives || undefined);
    await again.finish!();
    assert.deepEqual([...(await table.pull())], [11]);
  });
}

test("a partial write is retried unless its cause is for good", async () => {
  let refusals: Message[] = [];
  const table = await counted({
    fetch: async (target, init) => {
      const response = await fetch(target, init);
      return refusals.length ? problem(refusals.shift()!) : response;
    },
  });
  const partial = (cause?: string) => ({ status: 503, code: "partial_write", cause });
  refusals = [partial("disk_full"), partial("disk_full"), partial()];
  await table.push([1]);
  // After a partial write, even a plain refusal leaves something to finish.
  for (const last of [partial("out_of_memory"), { status: 401, code: "unauthorized" }]) {
    refusals = [partial(), last];
    const error = await failure(table.push([10]));
    assert.equal(error.code, last.code);
    await table.push([100]);
    await error.finish!();
  }
  assert.deepEqual([...(await table.pull())], [221]);
  assert.equal((await failure(table.push([1, 2]))).finish, undefined);
});

test("a table is declared anew, updated and copied", async () => {
  const client = new Client(url, { token });
  const name = unique();
  const [a, b] = ["a", "b"].map((name) => ({ name, shape: [1] }));
  const old = await client.denseTable(name, { shapes: [a, b], ...counter });
  await old.assign([1, 2]);
  const swapped = { shapes: [b, a], ...counter };
  await assert.rejects(client.denseTable(name, swapped), { code: "config_conflict" });
  const tower = await client.denseTable(name, { ...swapped, on_change: "update" });
  await assert.rejects(old.push([10, 0]), { code: "stale_layout" });
  await old.refresh();
  await old.push([0, 10]);
  await tower.update({ frozen: true });
  assert.equal(tower.config.frozen, true);
  await assert.rejects(tower.push([1, 1]), { code: "frozen" });
  const copy = await tower.copy(unique(), { frozen: false });
  await copy.push([1, 1]);
  assert.deepEqual([...(await tower.pull()), ...(await copy.pull())], [2, 11, 3, 12]);
});
