/**
 * - `invalid`: the call made no sense, or broke a limit. Nothing was sent.
 * - `refused`: it was turned down, as the second answer to a call is, or a POST that gets 429.
 * - `denied`: the gateway does not allow this request.
 * - `unreachable`: it was tried several times and did not get through.
 * - `closed`: the session was closed first.
 */
export type ErrorKind = "invalid" | "refused" | "denied" | "unreachable" | "closed";

/** Every failure of the client. `message` is a sentence that can be shown to the user. */
export class StepwireError extends Error {
  override readonly name = "StepwireError";

  constructor(
    readonly kind: ErrorKind,
    message: string,
    /** The seconds that the gateway asked the client to wait, in `Retry-After`. */
    readonly retryAfter?: number,
  ) {
    super(message);
  }
}

export function invalid(message: string): StepwireError {
  return new StepwireError("invalid", message);
}
