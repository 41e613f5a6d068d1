// Follows the gateway's models while the page is in view.

import { call, CallFailed } from "./gateway.js";

const INTERVAL_MS = 1000;

/** Returns a function that starts afresh, as a new key needs. */
export function watchGateway(onChange, onFailure) {
  let latest = new AbortController();

  async function follow(signal) {
    let shown = null;
    while (!signal.aborted) {
      try {
        if (!document.hidden || !shown) {
          const calls = ["v1/status", "v1/models"].map((path) => call(path, { signal }));
          const [status, { models }] = await Promise.all(calls);
          const seen = JSON.stringify([status, models]);
          if (seen !== shown && !signal.aborted) onChange(status, models);
          shown = seen;
        }
      } catch (error) {
        if (!(error instanceof CallFailed)) throw error;
        if (!signal.aborted) onFailure(error);
        // Asking again with the same key would only be refused again.
        if (error.needsKey) return;
        shown = null;
      }
      await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
    }
  }

  function restart() {
    latest.abort();
    latest = new AbortController();
    follow(latest.signal);
  }

  restart();
  return restart;
}
