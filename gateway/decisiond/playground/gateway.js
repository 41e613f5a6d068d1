// Calls to the gateway that served the page. The key is held here and stored nowhere.

const UNAUTHENTICATED = 401;

let key = "";

export class CallFailed extends Error {
  constructor(message, needsKey = false) {
    super(message);
    this.needsKey = needsKey;
  }
}

export function useKey(text) {
  key = text.trim();
}

// Relative, so that the page also works under a proxy's path.
export const urlOf = (path) => new URL(path, location.origin + location.pathname).href;

export async function call(path, { headers = {}, ...options } = {}) {
  if (/[^ -~]/.test(key)) throw new CallFailed("An API key is one line of ASCII.", true);
  const authorization = key ? { Authorization: `Bearer ${key}` } : {};
  let response;
  try {
    response = await fetch(urlOf(path), { ...options, headers: { ...headers, ...authorization }, redirect: "error" });
  } catch {
    throw new CallFailed("The gateway cannot be reached.");
  }
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  if (response.status === UNAUTHENTICATED) {
    throw new CallFailed(key ? "The API key is not valid." : "This gateway needs an API key. Enter yours above.", true);
  }
  throw new CallFailed(refusal(response.status, body?.detail));
}

function refusal(status, detail) {
  if (!Array.isArray(detail)) return `${detail?.message ?? "The reply could not be read"} (HTTP ${status})`;
  return detail.map(({ loc, msg }) => [loc.slice(1).join("."), msg].filter(Boolean).join(": ")).join("\n");
}
