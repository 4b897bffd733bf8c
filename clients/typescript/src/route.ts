import type { Message } from "./wire.js";

/** A server's `/v1/info`: empty if it answers with something else, undefined if it does not answer. */
type Probe = (url: string, milliseconds: number) => Promise<Message | undefined>;

const QUIET_MS = 500; // A request may go unanswered for this long before any server is probed.
const RECHECK_MS = 1000; // after a server has shown that it is alive; a takeover takes longer
const UNREACHABLE_MS = 3000; // A server that is silent for this long is left for any that answers.
const [WATCH_MS, PROBE_MS, LEARN_MS] = [50, 200, 1000];
const ASK_PAUSE_MS = 500;
const [AVOID_FACTOR, MAX_AVOID_MS] = [10, 30_000];

const termOf = (info: Message): number => info.pair?.term ?? 0;

/** The URLs that can take a request: those given, and the other copy of each that is in a pair. */
export class Route {
  urls: string[];
  /** The one in use. */
  current: string;
  private ranks = new Map<string, number>();
  private hasAnswered = new Set<string>();
  private silentSince = new Map<string, number>();
  private abandonedAt = new Map<string, number>();
  private avoidedUntil = new Map<string, number>();
  private nextProbe = 0;
  private learning?: Promise<void>;
  private hasLearned = false;
  /** The copies of rank 0, which no resize removes. */
  private lead: string[] = [];
  /** How the cluster spells each URL that is known to be one of its servers. */
  private listedAs = new Map<string, string | undefined>();
  private nextAsk = 0;

  constructor(
    given: string | readonly string[],
    private probe: Probe,
  ) {
    const urls = [given].flat().flatMap((entry) => `${entry}`.split(/\s*[,+]\s*(?=https?:\/\/)/));
    if (!urls.length) throw new TypeError("the list of URLs is empty");
    for (const url of urls) {
      if (!/^https?:\/\/./.test(url))
        throw new TypeError(`write ${url} like http://127.0.0.1:8000`);
    }
    this.urls = [...new Set(urls.map((url) => url.replace(/\/+$/, "")))];
    this.current = this.urls[0];
  }

  /** Ask for the other copies, unless a server has answered that already. It never throws. */
  learn(): Promise<void> {
    const ask = async (url: string) => {
      const info = await this.probe(url, LEARN_MS);
      return info ? { url, info } : Promise.reject();
    };
    return (this.learning ??= Promise.any(this.urls.map(ask)).then(
      ({ url, info }) => {
        const copies = Array.isArray(info.copies) ? info.copies : [];
        if (copies.length) this.listedAs.set(url, copies[info.rank]?.[0]);
        this.addCopies(copies);
      },
      () => (this.learning = undefined),
    ));
  }

  /** Asked of a URL that fails. If its server has left the cluster, it is given up. */
  async hasLeft(url: string): Promise<boolean> {
    if (!this.urls.includes(url)) return true;
    const name = this.listedAs.get(url);
    const mayLeave = this.listedAs.has(url) && !this.lead.includes(name ?? url);
    if (!mayLeave || performance.now() < this.nextAsk) return false;
    this.nextAsk = performance.now() + ASK_PAUSE_MS;
    const ask = async (lead: string) => (await this.probe(lead, LEARN_MS)) ?? Promise.reject();
    const info = await Promise.any(this.lead.map(ask)).catch(() => undefined);
    if (!info?.placement || info.copies.flat().includes(name)) return false;
    const staying = this.urls.filter((other) => other !== url);
    this.urls = staying.length ? staying : [...this.lead];
    if (this.current === url) this.current = this.urls[0];
    return true;
  }

  /** The same URLs, from the first. Each process describes itself, so `info` starts there. */
  fromTheStart(): Route {
    return new Route(this.urls, this.probe);
  }

  answered(url: string, isForwarded: boolean): void {
    this.hasAnswered.add(url);
    this.silentSince.delete(url);
    const other = isForwarded && url === this.current && this.others(url)[0];
    if (other && performance.now() >= (this.avoidedUntil.get(other) ?? 0)) this.current = other;
  }

  /** Says whether there is another URL to try. */
  failed(url: string, millisecondsLost: number): boolean {
    // A primary that only its standby can reach must not hold up every other request.
    const avoid = Math.min(AVOID_FACTOR * millisecondsLost, MAX_AVOID_MS);
    this.avoidedUntil.set(url, performance.now() + avoid);
    const next = this.urls[(this.urls.indexOf(url) + 1) % this.urls.length];
    if (url === this.current) this.current = next;
    return next !== url;
  }

  /** Call `abandon` if a request sent now should go elsewhere. Gives a function that ends this. */
  watch(url: string, abandon: () => void): () => void {
    if (this.hasLearned && this.urls.length === 1) return () => {};
    const sentAt = performance.now();
    let isOver = false;
    const check = async () => {
      if (this.urls.length > 1 && performance.now() >= this.nextProbe) await this.reconsider(url);
      if (isOver) return;
      if ((this.abandonedAt.get(url) ?? -1) > sentAt) abandon();
      else timer = setTimeout(check, WATCH_MS);
    };
    let timer = setTimeout(check, QUIET_MS);
    return () => {
      isOver = true;
      clearTimeout(timer);
    };
  }

  private addCopies(copies: string[][]): void {
    this.hasLearned = true;
    this.lead = Array.isArray(copies[0]) ? copies[0] : [];
    copies.forEach((urls, rank) => {
      // A URL that is not among the peers may be a proxy, past which nothing can be reached.
      if (!Array.isArray(urls) || !urls.some((url) => this.urls.includes(url))) return;
      this.urls.push(...urls.filter((url) => !this.urls.includes(url)));
      for (const url of urls) {
        this.ranks.set(url, rank);
        this.listedAs.set(url, url);
      }
    });
  }

  /** Waiting requests share their probes. */
  private async reconsider(url: string): Promise<void> {
    this.nextProbe = Infinity;
    const successor = await this.successor(url);
    if (successor) {
      this.current = successor;
      this.abandonedAt.set(url, performance.now());
    }
    this.nextProbe = performance.now() + (this.silentSince.has(url) ? 0 : RECHECK_MS);
  }

  /** Where to go instead. Undefined if the server may just be waiting, as at a barrier. */
  private async successor(url: string): Promise<string | undefined> {
    const now = performance.now();
    const own = await this.probe(url, PROBE_MS);
    if (own) this.answered(url, false);
    else if (!this.silentSince.has(url)) this.silentSince.set(url, now);
    if (own?.rank !== undefined) this.ranks.set(url, own.rank);
    const silence = now - (this.silentSince.get(url) ?? now);
    const isUnreachable = silence >= UNREACHABLE_MS || !this.hasAnswered.has(url);
    for (const other of this.others(url)) {
      if (!isUnreachable && !this.mayBePaired(url, other)) continue;
      const info = await this.probe(other, PROBE_MS);
      if (info?.limits && (isUnreachable || this.hasTakenOver(url, own, info))) return other;
    }
  }

  private hasTakenOver(url: string, own: Message | undefined, other: Message): boolean {
    if (other.role !== "primary" || !other.pair) return false;
    // A deposed primary may not know it yet, so the later term decides.
    const isLater = !own || (own.limits && termOf(other) > termOf(own));
    return isLater && (this.ranks.get(url) ?? other.rank) === other.rank;
  }

  private mayBePaired(url: string, other: string): boolean {
    const [first, second] = [this.ranks.get(url), this.ranks.get(other)];
    return first === undefined || second === undefined || first === second;
  }

  /** In turn from this one, but the same rank's other copy first. */
  private others(url: string): string[] {
    const place = this.urls.indexOf(url);
    const order = (other: string) => (this.mayBePaired(url, other) ? 0 : 1);
    const others = [...this.urls.slice(place + 1), ...this.urls.slice(0, place)];
    return others.sort((first, second) => order(first) - order(second));
  }
}
