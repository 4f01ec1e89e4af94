// Which view the address names.
//
//   view("job", async ({id, query}) => {
//     const job = await get("job", id);
//     return job ? {title: job.name, body: [heading(job.name), card("Steps", …)]} : missing("job", id);
//   });
//
// That draws `#/job/ID`. `query` is a URLSearchParams. While the log grows, the function is called again, at most
// once in `every` ms (the third argument, {every: 1000}), and its body is patched onto the page. `redraw()` does
// the same at once, and also follows a resize. So keep a view's state in the address, with `setQuery`.
// A view of an earlier moment also gives its time as `past`, which the header then shows.
//
//   href("job", id)  href("", null, {at: seq})  href("rack", name, {at: seq})  link("node", name)  link("job", id)

const VIEWS = new Map();
const drawn = { place: null, title: "", turn: 0, at: 0, timer: 0, pending: 0, stale: false, past: null };

function view(kind, draw, { every = 1000 } = {}) {
  VIEWS.set(kind, { draw, every });
}

function href(kind, id = null, query = {}) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => (value ?? "") !== "")));
  return `#/${kind}${id === null ? "" : `/${encodeURIComponent(id)}`}${search && `?${search}`}`;
}

function link(kind, id, text = kind === "job" ? fmt.job(id) : fmt.plain(String(id)), query = {}) {
  return el("a.name", { href: href(kind, id, query) }, text);
}

function route() {
  const [, kind, id, search] = /^#?\/?([^/?]*)(?:\/([^?]*))?(?:\?(.*))?$/s.exec(location.hash);
  const query = new URLSearchParams(search);
  try {
    return { kind, id: id ? decodeURIComponent(id) : null, query };
  } catch {
    return { kind, id, query }; // a percent sign that was typed as it is
  }
}

// Changes a part of the address, with no new entry in the browser's history. Null takes it out.
function setQuery(changes) {
  const { kind, id, query } = route();
  history.replaceState(null, "", href(kind, id, { ...Object.fromEntries(query), ...changes }));
  return redraw();
}

function missing(kind, id) {
  const title = `No such ${kind}`;
  const text = el("p", `This log has no ${kind} named `, el("b.name", fmt.plain(id ?? "")), ". ", SAVED?.left_out);
  return { title, body: [heading(title), card(null, text, el("p.quiet", "Press / to search."))] };
}

async function redraw() {
  if (!present.now) return;
  const [turn, main, asked] = [++drawn.turn, byId("view"), route()];
  const place = href(asked.kind, asked.id);
  clearTimeout(drawn.timer);
  Object.assign(drawn, { timer: 0, stale: false, pending: drawn.pending + 1 });
  if (place !== drawn.place) main.setAttribute("aria-busy", true);
  let page;
  try {
    if (asked.kind === "incident") asked.id = await wholeIncidentId(asked.id);
    page = VIEWS.has(asked.kind) ? await VIEWS.get(asked.kind).draw(asked) : missing("view", asked.kind);
  } catch (error) {
    if (!(error instanceof Unanswered)) reportError(error);
    else drawn.stale = true;
    const text = `${error.message} ${drawn.stale ? "This page will try again by itself." : ""}`;
    if (place !== drawn.place) page = { title: "Not loaded", body: card("This view is not loaded", el("p", text)) };
  }
  Object.assign(drawn, { at: performance.now(), pending: drawn.pending - 1 });
  if (turn === drawn.turn && page) showPage(page, place, asked.kind);
  if (drawn.stale) redrawSoon();
}

function showPage({ title, body, past = null }, place, kind) {
  const [main, moved] = [byId("view"), place !== drawn.place];
  Object.assign(drawn, { title, past });
  document.body.classList.toggle("in-the-past", past !== null);
  showState();
  showTitle();
  if (moved) main.replaceChildren();
  patch(main, body);
  main.setAttribute("aria-busy", false);
  main.dataset.place = place;
  if (!moved) return;
  const section = href({ rack: "", incident: "incidents" }[kind] ?? kind);
  for (const tab of document.querySelectorAll("#bar nav a")) {
    tab.setAttribute("aria-current", tab.getAttribute("href") === section && "page");
  }
  if (drawn.place !== null) {
    if (document.activeElement !== byId("find")) main.focus({ preventScroll: true });
    scrollTo(0, history.state?.scrolled ?? 0);
    announce(title);
  }
  drawn.place = place;
}

// A tab in the background still tells how many things need a person, or that it cannot know.
function showTitle() {
  const { now } = present;
  const news = now && !SAVED && (connection.problem || now.unreachable ? "offline" : now.acute);
  document.title = `${news ? `(${news}) ` : ""}${drawn.title && `${drawn.title} · `}Rackward`;
}

// For news from the server. A page that nobody sees is drawn when it is seen again.
function redrawSoon() {
  drawn.stale = true;
  if (!present.now || drawn.timer || drawn.pending || document.hidden) return;
  const every = VIEWS.get(route().kind)?.every ?? 1000;
  drawn.timer = setTimeout(redraw, drawn.at + every - performance.now());
}

addEventListener("hashchange", redraw);
addEventListener("resize", redrawSoon);
document.addEventListener("visibilitychange", () => drawn.stale && redrawSoon());
// So that Back returns to the same place in a long view.
history.scrollRestoration = "manual";
document.addEventListener("click", (event) => {
  if (event.target.closest("a")) history.replaceState({ scrolled: scrollY }, "");
});
