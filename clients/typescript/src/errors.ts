import type { Message } from "./wire.js";

/** A failed call. Without `status`, no answer came in time, and a write may have been applied. */
export class ParamServerError extends Error {
  override name = "ParamServerError";
  readonly status?: number;
  readonly code?: string;

  constructor(
    detail: string,
    readonly problem: Record<string, unknown> = {},
    /**
     * Present if a write may have been applied, in whole or in part. It sends the same bytes with
     * the same retry key, so the write then counts exactly once. It gives the server's reply.
     */
    readonly finish?: () => Promise<Message>,
  ) {
    super(detail);
    this.status = problem.status as number | undefined;
    this.code = problem.code as string | undefined;
  }
}
