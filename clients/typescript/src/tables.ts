/** Rows go in and out flat, one after another. Each `…Call` method makes an entry for a batch. */
import { pathOf, REWRITE_SECONDS, type Call, type Runner } from "./call.js";
import { asIds } from "./ids.js";
import type { Keys } from "./keys.js";
import { Matrix, type Message } from "./wire.js";

export type Ids = ArrayLike<bigint | number>;
/** Rows by id, or by text key. The server hashes a key in the table's `namespace`. */
export type Rows = Ids | { keys: readonly string[] };
type Floats = ArrayLike<number>;

export interface Bags {
  /** n + 1 boundaries in the ids, for n bags. */
  offsets?: ArrayLike<number>;
  combiner?: "sum" | "mean" | "sqrtn";
  weights?: Floats;
}

interface Step {
  worker?: number;
  round?: number;
  /** What the worker's `join` gave, so the server can refuse a replaced worker's push. */
  join?: number;
  lr?: number;
}

export interface Page {
  ids: BigUint64Array;
  /** Of a table with `keep_keys`. */
  keys?: Keys;
  values: Float32Array;
  /** Null after the last page. */
  cursor: string | null;
}

export interface Changes {
  ids: BigUint64Array;
  /** Of a table with `keep_keys`. */
  keys?: Keys;
  values: Float32Array;
  deleted: BigUint64Array;
  cursor: string;
  more: boolean;
}

const floats = (values: Floats) =>
  values instanceof Float32Array ? values : Float32Array.from(values);
const values = (result: Message): Float32Array => result.values;
const nothing = () => {};

class Table {
  readonly name: string;

  constructor(
    protected client: Runner,
    public config: Message,
    /** Of a dense table. The server refuses weights and gradients that were laid out otherwise. */
    protected layout?: string,
  ) {
    this.name = config.name;
  }

  /** Change the live table's config. Its weights stay. */
  async update(changes: Message): Promise<void> {
    this.take(await this.client.request("PATCH", pathOf(this.name), changes, REWRITE_SECONDS));
  }

  /** Make a new table with this one's weights and optimizer state, and these changes. */
  async copy(name: string, changes: Message = {}): Promise<this> {
    const path = `${pathOf(this.name)}/copy`;
    const copy = await this.client.request("POST", path, { ...changes, name }, REWRITE_SECONDS);
    const Handle = this.constructor as new (...parts: ConstructorParameters<typeof Table>) => this;
    return new Handle(this.client, copy.config, copy.layout);
  }

  /** Read `config` again, after someone else has changed it. */
  async refresh(): Promise<void> {
    this.take(await this.client.request("GET", pathOf(this.name)));
  }

  private take({ config, layout }: Message): void {
    this.config = config;
    this.layout = layout;
  }

  protected call<T>(op: string, fields: Message, read: (result: Message) => T): Call<T> {
    return { table: this.name, op, fields, read };
  }
}

export class SparseTable extends Table {
  async pull(ids: Rows, options: Bags & { training?: boolean } = {}): Promise<Float32Array> {
    return this.client.run(this.pullCall(ids, options));
  }

  async push(ids: Rows, grads: Floats, options: Bags & Step = {}): Promise<void> {
    return this.client.run(this.pushCall(ids, grads, options));
  }

  /** Have a table on disk start to read these rows. It does not wait for them. */
  async prefetch(ids: Rows): Promise<void> {
    return this.client.run(this.prefetchCall(ids));
  }

  /** Set rows, and keep the optimizer's state. Gives whether they were set. */
  async assign(ids: Rows, rows: Floats, options: { if_unset?: boolean } = {}): Promise<boolean> {
    const fields = { ...named(ids), values: this.rows(rows), ...options };
    return this.client.run(this.call("push_sparse_param", fields, (result) => result.applied));
  }

  /** Remove rows. With `purge` they leave the data directory too, but not the `checkpoints`. */
  async delete(
    ids: Rows,
    options: { purge?: boolean } = {},
  ): Promise<{ deleted: number; checkpoints?: string[] }> {
    const read = ({ deleted, checkpoints }: Message) => ({ deleted, checkpoints });
    const call = this.call("delete", { ...named(ids), ...options }, read);
    return this.client.run(call, options.purge ? 86_400 : 0);
  }

  /** One page of the table's rows. Pass its `cursor` to get the next. */
  scan(cursor?: string, limit?: number): Promise<Page> {
    return this.client.run(this.call("scan", { cursor, limit }, (result) => result as Page));
  }

  /** All that the table holds for those of these rows that exist, optimizer state included. */
  async inspect(ids: Rows): Promise<Omit<Page, "cursor"> & Message> {
    return this.client.run(this.call("inspect", named(ids), (result) => result as Page));
  }

  /** What was written or deleted since the cursor, or without one every row. */
  changes(cursor?: string, limit?: number): Promise<Changes> {
    return this.client.run(this.call("changes", { cursor, limit }, (result) => result as Changes));
  }

  pullCall(ids: Rows, options: Bags & { training?: boolean } = {}): Call<Float32Array> {
    return this.call("pull_sparse", withIds(ids, options), values);
  }

  pushCall(ids: Rows, grads: Floats, options: Bags & Step = {}): Call<void> {
    return this.call("push_sparse", { ...withIds(ids, options), grads: this.rows(grads) }, nothing);
  }

  prefetchCall(ids: Rows): Call<void> {
    return this.call("prefetch", named(ids), nothing);
  }

  private rows(flat: Floats): Matrix {
    if (flat.length % this.config.dim) {
      throw new RangeError(`${flat.length} values do not make rows of ${this.config.dim}`);
    }
    return new Matrix(floats(flat), this.config.dim);
  }
}

export class DenseTable extends Table {
  async pull(): Promise<Float32Array> {
    return this.client.run(this.pullCall());
  }

  async push(grads: Floats, options: Step = {}): Promise<void> {
    return this.client.run(this.pushCall(grads, options));
  }

  async assign(weights: Floats, options: { if_unset?: boolean } = {}): Promise<boolean> {
    const fields = { values: floats(weights), layout: this.layout, ...options };
    return this.client.run(this.call("push_dense_param", fields, (result) => result.applied));
  }

  pullCall(): Call<Float32Array> {
    return this.call("pull_dense", {}, values);
  }

  pushCall(grads: Floats, options: Step = {}): Call<void> {
    const fields = { grads: floats(grads), layout: this.layout, ...options };
    return this.call("push_dense", fields, nothing);
  }
}

function named(rows: Rows): Message {
  // Every array has a method `keys`, so that cannot tell the two apart.
  return (rows as Ids).length === undefined && "keys" in rows
    ? { keys: rows.keys }
    : { ids: asIds(rows as Ids) };
}

function withIds(ids: Rows, { offsets, weights, ...rest }: Bags): Message {
  const bags = {
    offsets: offsets && Int32Array.from(offsets),
    weights: weights && floats(weights),
  };
  return { ...named(ids), ...bags, ...rest };
}
