/** The names exported here are the client's whole public surface. */
export type { Call } from "./call.js";
export { Client, type Info, type Options } from "./client.js";
export { ParamServerError } from "./errors.js";
export { hashIds } from "./ids.js";
export type { Keys } from "./keys.js";
export {
  DenseTable,
  SparseTable,
  type Bags,
  type Changes,
  type Ids,
  type Page,
  type Rows,
} from "./tables.js";
export type { Message } from "./wire.js";
