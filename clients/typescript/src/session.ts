import { ParamServerError } from "./errors.js";
import { decodeBinary, encodeBinary, toJson, withTypedArrays, type Message } from "./wire.js";

const JSON_TYPE = "application/json";
const BINARY_TYPE = "application/x-safetensors";
const RETRIED = [408, 429, 502, 503, 504];

export interface Options {
  token?: string;
  /** How operations travel. The default is "binary". */
  encoding?: "binary" | "json";
  /** Seconds that a call may take, retries included. The default is 60. */
  timeout?: number;
  fetch?: typeof fetch;
}

/** Requests to one server, with retries under which a write counts once. */
export class Session {
  /** Each has one request in flight at a time, as retry keys require. */
  private idleLanes: { name: string; count: number }[] = [];

  constructor(
    private url: string,
    private options: Options,
  ) {
    if (!/^https?:\/\/./.test(url)) throw new TypeError(`write ${url} like http://127.0.0.1:8000`);
  }

  async request(method: string, path: string, message?: Message, patience = 0): Promise<Message> {
    const isOperation = /^\/v1\/(batch|tables\/.+\/.+)$/.test(path);
    const binary = isOperation && this.options.encoding !== "json";
    const body = message && (binary ? encodeBinary(message) : toJson(message));
    const name = () => crypto.getRandomValues(new BigUint64Array(2)).join("");
    const lane = this.idleLanes.pop() ?? { name: name(), count: 0 };
    const headers = new Headers({
      "content-type": binary ? BINARY_TYPE : JSON_TYPE,
      "idempotency-key": `${lane.name}:${++lane.count}`,
    });
    if (this.options.token) headers.set("authorization", `Bearer ${this.options.token.trim()}`);
    try {
      const reply = await this.untilAnswered(path, { method, headers, body }, patience);
      return isOperation && !binary ? withTypedArrays(reply) : reply;
    } finally {
      this.idleLanes.push(lane);
    }
  }

  private async untilAnswered(path: string, init: RequestInit, patience: number): Promise<Message> {
    const seconds = (this.options.timeout ?? 60) + patience;
    const deadline = performance.now() + seconds * 1000;
    for (let pause = 5; ; pause = Math.min(2 * pause, 1000)) {
      const signal = AbortSignal.timeout(Math.max(1, Math.ceil(deadline - performance.now())));
      let problem: Message;
      let wait = pause;
      try {
        const send = this.options.fetch ?? fetch;
        const response = await send(this.url.replace(/\/+$/, "") + path, { ...init, signal });
        if (response.ok) return await read(response);
        problem = await problemOf(response);
        wait = Number(response.headers.get("retry-after")) * 1000 || pause;
      } catch (error) {
        problem = { detail: String((error as Error).cause ?? error) };
      }
      if (problem.status && !RETRIED.includes(problem.status)) {
        throw new ParamServerError(problem.detail, problem);
      }
      wait *= 1 + Math.random() / 2; // Callers that failed together should not return together.
      if (performance.now() + wait >= deadline) {
        const detail = `no answer from ${this.url} within ${seconds} s (${problem.detail})`;
        throw new ParamServerError(detail, problem);
      }
      await new Promise((resolve) => setTimeout(resolve, wait));
    }
  }
}

async function read(response: Response): Promise<Message> {
  const isBinary = response.headers.get("content-type") === BINARY_TYPE;
  return isBinary ? decodeBinary(await response.arrayBuffer()) : await response.json();
}

async function problemOf(response: Response): Promise<Message> {
  if (response.headers.get("content-type") === "application/problem+json") return response.json();
  const text = (await response.text()).slice(0, 200);
  return { status: response.status, detail: `HTTP ${response.status}: ${text}` };
}
