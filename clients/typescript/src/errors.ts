/** A failed call. Without `status`, no answer came in time, and a write may have been applied. */
export class ParamServerError extends Error {
  override name = "ParamServerError";
  readonly status?: number;
  readonly code?: string;

  constructor(
    detail: string,
    readonly problem: Record<string, unknown> = {},
  ) {
    super(detail);
    this.status = problem.status as number | undefined;
    this.code = problem.code as string | undefined;
  }
}
