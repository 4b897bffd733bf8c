import { ParamServerError } from "./errors.js";
import { Route } from "./route.js";
import { decodeBinary, encodeBinary, toJson, withTypedArrays, type Message } from "./wire.js";

const JSON_TYPE = "application/json";
const BINARY_TYPE = "application/x-safetensors";
const RETRIED = [408, 429, 502, 503, 504];
const KEEP_THE_METHOD = [307, 308];
/** With these, or with no code as from a proxy, another copy may well answer. */
const FAILOVER_CODES = [undefined, "no_primary", "unconfirmed", "shutting_down", "not_ready"];
const [FAILOVER_MS, FAILOVER_PAUSE_MS] = [5000, 30]; // For so long, pauses are no longer than this.
const INFO_PATH = "/v1/info";

export interface Options {
  token?: string;
  /** How operations travel. The default is "binary". */
  encoding?: "binary" | "json";
  /** Seconds that a call may take, retries included. The default is 60. */
  timeout?: number;
  fetch?: typeof fetch;
}

type SendResult = { reply: Message } | { detail: string; problem: Message; mayBeApplied: boolean };

/** Requests to one server or pair, with retries under which a write counts once. */
export class Session {
  /** Retry keys not in use. A server allows one request in flight for each key name. */
  private idleKeys: { name: string; count: number }[] = [];
  private route: Route;

  constructor(
    url: string | readonly string[],
    private options: Options,
  ) {
    this.route = new Route(url, (server, milliseconds) => this.probe(server, milliseconds));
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
    const headers = this.headers({
      "content-type": binary ? BINARY_TYPE : JSON_TYPE,
      "idempotency-key": `${key.name}:${++key.count}`,
    });
    const send = async (mayBeApplied: boolean): Promise<Message> => {
      const learning = this.route.learn();
      const result = await this.sendWithRetries(path, { method, headers, body }, extraSeconds);
      if ("reply" in result) {
        await learning; // From the first reply on, the primary may fail.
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

  private headers(fields: Record<string, string> = {}): Headers {
    const headers = new Headers(fields);
    if (this.options.token) headers.set("authorization", `Bearer ${this.options.token.trim()}`);
    return headers;
  }

  private async probe(url: string, milliseconds: number): Promise<Message | undefined> {
    const send = this.options.fetch ?? fetch;
    try {
      const signal = AbortSignal.timeout(milliseconds);
      const init = { method: "GET", headers: this.headers(), signal, redirect: "manual" } as const;
      const response = await send(url + INFO_PATH, init);
      const text = await response.text();
      return response.ok && typeOf(response) === JSON_TYPE ? { ...JSON.parse(text) } : {};
    } catch {
      return undefined;
    }
  }

  private async sendWithRetries(
    path: string,
    init: RequestInit,
    extraSeconds: number,
  ): Promise<SendResult> {
    const seconds = (this.options.timeout ?? 60) + extraSeconds;
    const deadline = performance.now() + seconds * 1000;
    const start = () => (path === INFO_PATH ? this.route.fromTheStart() : this.route);
    let route = start();
    let problem: Message | undefined;
    let mayBeApplied = false;
    let hurryUntil: number | undefined;
    for (let pause = 5; ; pause = Math.min(2 * pause, 1000)) {
      const [url, sentAt, attempt] = [route.current, performance.now(), new AbortController()];
      const [target, { signal }] = [url + path, attempt];
      const abandon = () => attempt.abort(new DOMException("timed out", "TimeoutError"));
      const timer = setTimeout(abandon, Math.min(Math.max(1, deadline - sentAt), 2 ** 31 - 1));
      const stopWatching = route.watch(url, abandon);
      let wait = pause;
      let isFailover = false;
      try {
        const send = this.options.fetch ?? fetch;
        // fetch would follow most redirects with a GET, and that answer would pass for a write's.
        let response = await send(target, { ...init, signal, redirect: "manual" });
        if (KEEP_THE_METHOD.includes(response.status)) {
          await response.body?.cancel();
          response = await send(target, { ...init, signal });
        }
        route.answered(url, response.headers.has("paramserver-forwarded"));
        if (response.ok) return { reply: await read(response) };
        problem = await problemOf(response);
        mayBeApplied ||= problem.status >= 500 && problem.status !== 507;
        // A server that has left may have been started afresh, as a spare.
        const hasLeft = problem.code === "wrong_server" && (await this.route.hasLeft(url));
        if (!hasLeft && !isRetried(problem))
          return { detail: problem.detail, problem, mayBeApplied };
        wait = Number(response.headers.get("retry-after")) * 1000 || pause;
        isFailover = FAILOVER_CODES.includes(problem.code) && route.failed(url, 0);
      } catch (error) {
        mayBeApplied = true;
        isFailover = route.failed(url, performance.now() - sentAt);
        // A timeout says less than any error, and a dead copy less than the other one's refusal.
        if (!problem || !(signal.aborted || (isFailover && problem.code))) {
          problem = { detail: String((error as Error).cause ?? error) };
        }
      } finally {
        clearTimeout(timer);
        stopWatching();
      }
      if (await this.route.hasLeft(url)) route = start();
      if (isFailover && performance.now() < (hurryUntil ??= performance.now() + FAILOVER_MS)) {
        wait = pause = Math.min(pause, FAILOVER_PAUSE_MS);
      }
      wait *= 1 + Math.random() / 2; // Callers that failed together should not return together.
      if (performance.now() + wait >= deadline) {
        const servers = route.urls.join(" or ");
        const detail = `no answer from ${servers} within ${seconds} s (${problem.detail})`;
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
