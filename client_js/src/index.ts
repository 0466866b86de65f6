export { type ErrorKind, StepwireError } from "./errors.ts";
export { connect } from "./session/session.ts";
export type * from "./types.ts";
export type * from "./wire/ui.ts";
export { isReference } from "./wire/ui.ts";
