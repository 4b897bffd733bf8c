import { ParamServerError } from "./errors.js";
import { decodeBinary, encodeBinary, toJson, withTypedArrays, type Message } from "./wire.js";

const JSON_TYPE = "application/json";
const BINARY_TYPE = "application/x-safetensors";
const RETRIED = [408, 429, 502, 503, 504];
const KEEP_THE_METHOD = [307, 308];

export interface Options {
  token?: string;
  /** How operations travel. The default is "binary". */
  encoding?: "binary" | "json";
  /** Seconds that a call may take, retries included. The default is 60. */
  timeout?: number;
  fetch?: typeof fetch;
}

type SendResult = { reply: Message } | { detail: string; problem: Message; mayBeApplied: boolean };

/** Requests to one server, with retries under which a write counts once. */
export class Session {
  /** Retry keys not in use. A server allows one request in flight for each key name. */
  private idleKeys: { name: string; count: number }[] = [];

  constructor(
    private url: string,
    private options: Options,
  ) {
    if (!/^https?:\/\/./.test(url)) throw new TypeError(`write ${url} like http://127.0.0.1:8000`);
  }

  async request(
    method: string,
    path: string,
    message?: Message,
    extraSeconds = 0,
  ): Promise<Message> {
    const isOperation = /^\/v1\/(batch|tables\/.+\/(?!(copy|declare)$).+)$/.test(path);
    const binary = isOperation && this.options.encoding !== "json";
    const body = message && (binary ? encodeBinary(message) : toJson(message));
    const name = () => crypto.getRandomValues(new BigUint64Array(2)).join("");
    const key = this.idleKeys.pop() ?? { name: name(), count: 0 };
    const headers = new Headers({
      "content-type": binary ? BINARY_TYPE : JSON_TYPE,
      "idempotency-key": `${key.name}:${++key.count}`,
    });
    if (this.options.token) headers.set("authorization", `Bearer ${this.options.token.trim()}`);
    const send = async (mayBeApplied: boolean): Promise<Message> => {
      const result = await this.sendWithRetries(path, { method, headers, body }, extraSeconds);
      if ("reply" in result) {
        return isOperation && !binary ? withTypedArrays(result.reply) : result.reply;
      }
      const canFinish = method !== "GET" && (mayBeApplied || result.mayBeApplied);
      const finish = canFinish ? () => send(true) : undefined;
      throw new ParamServerError(result.detail, result.problem, finish);
    };
    try {
      const reply = await send(false);
      this.idleKeys.push(key);
      return reply;
    } catch (error) {
      // `finish` still needs the key, which a later write under its name would make stale.
      if (!(error as ParamServerError).finish) this.idleKeys.push(key);
      throw error;
    }
  }

  private async sendWithRetries(
    path: string,
    init: RequestInit,
    extraSeconds: number,
  ): Promise<SendResult> {
    const seconds = (this.options.timeout ?? 60) + extraSeconds;
    const deadline = performance.now() + seconds * 1000;
    const target = this.url.replace(/\/+$/, "") + path;
    let problem: Message | undefined;
    let mayBeApplied = false;
    for (let pause = 5; ; pause = Math.min(2 * pause, 1000)) {
      const signal = AbortSignal.timeout(Math.max(1, Math.ceil(deadline - performance.now())));
      let wait = pause;
      try {
        const send = this.options.fetch ?? fetch;
        // fetch would follow most redirects with a GET, and that answer would pass for a write's.
        let response = await send(target, { ...init, signal, redirect: "manual" });
        if (KEEP_THE_METHOD.includes(response.status)) {
          await response.body?.cancel();
          response = await send(target, { ...init, signal });
        }
        if (response.ok) return { reply: await read(response) };
        problem = await problemOf(response);
        mayBeApplied ||= problem.status >= 500 && problem.status !== 507;
        if (!isRetried(problem)) return { detail: problem.detail, problem, mayBeApplied };
        wait = Number(response.headers.get("retry-after")) * 1000 || pause;
      } catch (error) {
        mayBeApplied = true;
        // An earlier error is more useful than the timeout of the last attempt.
        if (!problem || !signal.aborted) {
          problem = { detail: String((error as Error).cause ?? error) };
        }
      }
      wait *= 1 + Math.random() / 2; // Callers that failed together should not return together.
      if (performance.now() + wait >= deadline) {
        const detail = `no answer from ${this.url} within ${seconds} s (${problem.detail})`;
        return { detail, problem, mayBeApplied };
      }
      await new Promise((resolve) => setTimeout(resolve, wait));
    }
  }
}

function isRetried({ status, code, cause }: Message): boolean {
  return code === "partial_write" && cause ? cause === "disk_full" : RETRIED.includes(status);
}

/** Without parameters, such as the charset that some proxies add. */
function typeOf(response: Response): string {
  return (response.headers.get("content-type") ?? "").split(";")[0].trim().toLowerCase();
}

async function read(response: Response): Promise<Message> {
  const isBinary = typeOf(response) === BINARY_TYPE;
  return isBinary ? decodeBinary(await response.arrayBuffer()) : await response.json();
}

async function problemOf(response: Response): Promise<Message> {
  const { status } = response;
  if (typeOf(response) === "application/problem+json") {
    return { detail: `HTTP ${status}`, ...(await response.json()), status };
  }
  const text = (await response.text()).slice(0, 200);
  const location = response.headers.get("location");
  // A browser hides a redirect's status and target.
  if (response.type === "opaqueredirect" || (location && status >= 300 && status < 400)) {
    const detail = `the server redirects to ${location ?? "another URL"}; give the client that URL`;
    return { status, detail };
  }
  return { status, detail: `HTTP ${status}: ${text}` };
}
