// Calls to the server. A failure's message is fit to show.

export async function api(path, { body, timeoutMs = 30_000 } = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header takes bytes, so spell the token's UTF-8 out.
  const token = String.fromCharCode(...new TextEncoder().encode(sessionStorage.token ?? ""));
  if (token) headers.Authorization = `Bearer ${token}`;
  const response = await fetch(`v1/${path}`, {
    method: body ? "POST" : "GET",
    headers,
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(timeoutMs),
  }).catch(() => {
    throw new Error("The server does not answer.");
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  const message = answer?.detail
    ? `The server says: ${answer.detail.replace(/\.$/, "")}.`
    : `The server does not answer: something in front of it sent HTTP ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, code: answer?.code });
}

/** Something that is read again and again. It keeps its last good value, and when that was. */
export class Feed {
  value;
  updated;
  error;
  #asked;
  #timer;

  constructor(read, { everyMs, patienceMs }) {
    Object.assign(this, { read, everyMs, patienceMs });
  }

  /** Why `value` is not up to date, if it is not. */
  get failure() {
    const isOverdue = this.#asked && performance.now() - this.#asked > this.patienceMs;
    return this.error?.message ?? (isOverdue ? "The server is slow to answer." : undefined);
  }

  get needsToken() {
    return this.error?.status === 401;
  }

  async poll(onChange) {
    if (this.#asked) return;
    clearTimeout(this.#timer);
    this.#asked = performance.now();
    try {
      [this.value, this.updated, this.error] = [await this.read(this.value), new Date(), undefined];
    } catch (error) {
      this.error = error;
    }
    this.#asked = undefined;
    if (!this.needsToken) this.#timer = setTimeout(() => this.poll(onChange), this.everyMs);
    onChange();
  }
}
