// The documents of console/documents.py, from the server or from inside a saved page.
//
//   await get("incidents")   await get("job", id)
//
// `get` encodes the id. It gives null where there is no such document, and throws `Unanswered` where the server
// does not answer, which the router deals with. Do not change what it returns. `SAVED` is null on a live page.
// `present.now` is the newest `now` document, which is there before any view is drawn.

const SAVED = byId("saved") && JSON.parse(byId("saved").textContent);
const present = { now: null };
const ANSWER_WITHIN_MS = 30_000;

class Unanswered extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

function get(kind, id) {
  const path = id === undefined ? kind : `${kind}/${encodeURIComponent(id)}`;
  return SAVED ? fromShard(path) : fromServer(path);
}

const shards = new Map();

async function fromShard(path) {
  const index = SAVED.firsts.findLastIndex((first) => first <= path);
  if (index < 0) return null;
  if (!shards.has(index)) shards.set(index, unpacked(byId(`shard-${index}`).textContent));
  const documents = await shards.get(index);
  return Object.hasOwn(documents, path) ? documents[path] : null;
}

function unpacked(base64) {
  const bytes = Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function fromServer(path) {
  const headers = { Authorization: `Bearer ${token}` };
  try {
    const answer = await fetch(`api/${path}`, { headers, signal: AbortSignal.timeout(ANSWER_WITHIN_MS) });
    if (answer.status === 404) return null;
    if (answer.ok) return await answer.json();
    const why = answer.headers.get("Content-Type")?.startsWith("text/plain") ? await answer.text() : "";
    throw new Unanswered(`The server answered ${answer.status}. ${why.slice(0, 200)}`.trim(), answer.status);
  } catch (error) {
    throw error instanceof Unanswered ? error : new Unanswered("The server does not answer.");
  }
}

// The token leaves the address bar, so that a copied link holds no secret.
function takeToken() {
  const address = new URL(location);
  const given = address.searchParams.get("token");
  const key = `rackward token ${address.pathname}`;
  if (given !== null) {
    address.searchParams.delete("token");
    history.replaceState(null, "", address);
  }
  try {
    if (given) localStorage.setItem(key, given);
    return given || localStorage.getItem(key);
  } catch {
    return given; // the browser is set to store nothing
  }
}

let token = SAVED ? null : takeToken();
