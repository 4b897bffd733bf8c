import { pathOf, REWRITE_SECONDS, type Call } from "./call.js";
import { ParamServerError } from "./errors.js";
import { Session, type Options } from "./session.js";
import { DenseTable, SparseTable } from "./tables.js";
import type { Message } from "./wire.js";

export type { Options };

/** With `on_change: "update"`, what differs from the table's last declaration is patched. */
type Declaration = { on_change?: "error" | "update" } & Message;

interface SparseConfig extends Declaration {
  dim: number;
  /** How rows are stored: "float32", "bfloat16", "float16" or "int8". They travel as float32. */
  dtype?: string;
  /** Keep each row's text key, for `scan`, `changes` and `inspect`. */
  keep_keys?: boolean;
  /** What text keys are hashed in. */
  namespace?: string;
  /** On disk, each server keeps `memory` of the rows cached: bytes, or such as "256MiB". */
  storage?: { type: "memory" } | { type: "disk"; memory?: number | string };
}

export interface Info extends Message {
  /** An older server gives none, and is a primary. */
  role?: "primary" | "standby" | "replica" | "spare";
  /** How far a replica may be behind its source. Null until it has first caught up. */
  lag_seconds?: number | null;
  /** The URL of a replica's source. */
  follows?: string | null;
  /** Why a replica cannot follow, if it cannot. */
  follow_error?: string | null;
  /** Each rank's one or two URLs. */
  copies?: string[][];
  /** Which of its pair's two URLs this server has. Null outside a pair. */
  copy?: number | null;
  /** The pair's `term`, which copy is `primary`, and whether the standby is `in_sync`. */
  pair?: Message | null;
}

type Results<Calls> = { [N in keyof Calls]: Calls[N] extends Call<infer T> ? T : never };

const resultOf = <T>(call: Call<T>, result: Message) =>
  call.read ? call.read(result) : (result as T);

/** A connection to a server, or to any server of a cluster. */
export class Client {
  private session: Session;

  /** With standbys, give several URLs, so that the client can start while one is down. */
  constructor(url: string | readonly string[] = "http://127.0.0.1:8000", options: Options = {}) {
    this.session = new Session(url, options);
  }

  /** Create a table of any kind, unless it exists with this config. Gives its description. */
  async create(declaration: { name: string; kind: string } & Declaration): Promise<Message> {
    const { on_change = "error", ...config } = declaration;
    if (on_change === "error") return this.request("POST", "/v1/tables", config);
    if (on_change !== "update") throw new TypeError('on_change must be "error" or "update"');
    try {
      const description = await this.request("POST", "/v1/tables", config, REWRITE_SECONDS);
      if (description.declared !== false) return description;
    } catch (error) {
      if (!(error instanceof ParamServerError && error.code === "config_conflict")) throw error;
    }
    return this.request("POST", `${pathOf(config.name)}/declare`, config, REWRITE_SECONDS);
  }

  async sparseTable(name: string, config: SparseConfig): Promise<SparseTable> {
    return new SparseTable(this, (await this.create({ name, kind: "sparse", ...config })).config);
  }

  /** Open a sparse table that exists. It only reads, so a replica or a read token allows it. */
  async openSparse(name: string): Promise<SparseTable> {
    return new SparseTable(this, (await this.describeAs(name, "sparse", "geo")).config);
  }

  /** The same for a dense table. */
  async openDense(name: string): Promise<DenseTable> {
    const { config, layout } = await this.describeAs(name, "dense");
    return new DenseTable(this, config, layout);
  }

  async denseTable(name: string, config: Declaration): Promise<DenseTable> {
    const description = await this.create({ name, kind: "dense", ...config });
    return new DenseTable(this, description.config, description.layout);
  }

  /** The server's version, limits and peers, with its role and lag. */
  info(): Promise<Info> {
    return this.request("GET", "/v1/info");
  }

  /** A table's `config` and `stats`. */
  describe(table: string): Promise<Message> {
    return this.request("GET", pathOf(table));
  }

  /** One operation. `extraSeconds` is added to the timeout, for a wait at a barrier. */
  async run<T = Message>(call: Call<T>, extraSeconds = 0): Promise<T> {
    const path = `${pathOf(call.table)}/${encodeURIComponent(call.op)}`;
    return resultOf(call, await this.request("POST", path, call.fields ?? {}, extraSeconds));
  }

  /** Operations in order, in one round trip. If one is refused, none is applied. */
  async batch<Calls extends Call<unknown>[]>(...calls: Calls): Promise<Results<Calls>> {
    const ops = calls.map(({ table, op, fields }) => ({ table, op, ...fields }));
    const { results } = await this.request("POST", "/v1/batch", { ops });
    return calls.map((call, n) => resultOf(call, results[n])) as Results<Calls>;
  }

  /** Any other route, with the same retries. */
  request(method: string, path: string, message?: Message, extraSeconds = 0): Promise<Message> {
    return this.session.request(method, path, message, extraSeconds);
  }

  private async describeAs(name: string, ...kinds: string[]): Promise<Message> {
    const description = await this.describe(name);
    const { kind } = description.config;
    if (!kinds.includes(kind))
      throw new TypeError(`${name} is a ${kind} table, not a ${kinds[0]} one`);
    return description;
  }
}
