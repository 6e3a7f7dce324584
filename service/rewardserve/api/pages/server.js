// Calls to the server, and plain words for the ways in which a whole call can fail.

const UNREACHABLE = "The server could not be reached. Check the connection, and try again.";

export class KeyRefused extends Error {}

// With a body it is a POST. The route is relative, so that it keeps a proxy's path prefix.
export async function call(route, { key, body, signal }) {
  const request = { headers: {}, signal };
  if (key) {
    request.headers.Authorization = `Bearer ${asHeaderBytes(key)}`;
  }
  if (body) {
    request.method = "POST";
    request.headers["Content-Type"] = "application/json";
    request.body = JSON.stringify(body);
  }

  let response;
  try {
    response = await fetch(route, request);
    if (response.ok) {
      return await response.json();
    }
  } catch {
    throw new Error(UNREACHABLE);
  }
  throw await refusal(response, key);
}

// A header holds bytes, and the server expects the key's in UTF-8.
function asHeaderBytes(text) {
  return String.fromCharCode(...new TextEncoder().encode(text));
}

async function refusal(response, key) {
  // A proxy's own error page is not JSON.
  const reply = await response.json().catch(() => null);
  const reason = reply?.error?.message ?? `status ${response.status}`;
  switch (response.status) {
    case 401:
      return new KeyRefused(key ? "That is not this server's key." : "This server needs its key.");
    case 404:
      return new Error("The server no longer has this reward. Reload the page to see those that it has.");
    case 413:
      return new Error("This is more text than the server takes at once. Shorten it, or remove a completion.");
    case 429:
    case 503:
      return new Error(`The server cannot take this just now (${reason}). Try again in a moment.`);
    case 408:
    case 502:
    case 504:
      return new Error(UNREACHABLE);
    default:
      return new Error(`The server could not score this: ${reason}.`);
  }
}
