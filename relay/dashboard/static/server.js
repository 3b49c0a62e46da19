// Calls the API. The token stays in this tab, and is never a cookie: other ports of localhost would get that.

const TOKEN = `relay token ${location.pathname}`;

// Takes the token, or the link that holds it.
export function setToken(given) {
  const inLink = given.match(/https?:\/\/\S*[?&]token=([^&#\s]+)/);
  sessionStorage.setItem(TOKEN, inLink?.[1] ?? encodeURIComponent(given.trim()));
}

export function takeTokenFromLink() {
  const token = new URLSearchParams(location.search).get("token");
  if (token === null) return;
  setToken(token);
  history.replaceState(null, "", location.pathname + location.hash);
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

export function query(values) {
  const text = new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0)).toString();
  return text && `?${text}`;
}

async function call(method, path, values = {}, json = undefined) {
  const headers = { "x-relay-dashboard": "1" };
  // A header cannot hold every character, and a real token is ASCII.
  const token = decodeURIComponent(sessionStorage.getItem(TOKEN) ?? "").replace(/[^ -~]/g, "?");
  if (token) headers.authorization = `Bearer ${token}`;
  const signal = method === "GET" ? AbortSignal.timeout(30_000) : null;
  const response = await fetch(`api/${path}${query(values)}`, { method, headers, signal, body: JSON.stringify(json) }).catch(() => {
    throw new Error("The server does not answer.");
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const error = new Error(body?.error ?? `The server answered ${response.status}.`);
  throw Object.assign(error, { status: response.status });
}

export const get = (path, values) => call("GET", path, values);
export const post = (path, values, json) => call("POST", path, values, json);
