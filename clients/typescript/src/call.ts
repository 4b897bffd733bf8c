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
}
