import type { Message } from "./wire.js";

/** An operation, and how to read its result. Send it with `Client.run` or `Client.batch`. */
export interface Call<T> {
  table: string;
  op: string;
  fields?: Message;
  read?: (result: Message) => T;
}

/** What a table needs from its client. */
export interface Runner {
  run<T>(call: Call<T>, extraSeconds?: number): Promise<T>;
  request(method: string, path: string, message?: Message, extraSeconds?: number): Promise<Message>;
}

/** How long a change that rewrites a table may keep its caller waiting. */
export const REWRITE_SECONDS = 86_400;

export const pathOf = (table: string) => `/v1/tables/${encodeURIComponent(table)}`;
