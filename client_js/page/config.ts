/** What `stepwire dev` serves at `/config.json`. */
export interface Config {
  readonly model: string;
  readonly scripted: boolean;
  readonly temporalUi: string;
  readonly starters: readonly { readonly title: string; readonly prompt: string }[];
}
