// One search for jobs, nodes, racks and incidents. An exact name wins: it hides names that only contain it.

const MOST_MATCHES = 12;
const search = { entries: null, seq: null, loading: false, matches: [], chosen: 0, going: false };

function searchEntries({ jobs, racks, incidents }) {
  const entry = (kind, id, name, about) => ({ kind, id, name, about, lower: name.toLowerCase() });
  const places = Object.entries(racks);
  return [
    ...places.flatMap(([rack, nodes]) => (rack ? entry("rack", rack, fmt.plain(rack), () => fmt.counted(nodes.length, "node")) : [])),
    ...jobs.map(([id, name, state, at]) => entry("job", id, name, () => `${state} · ${fmt.time(at).slice(0, 16)}`)),
    ...places.flatMap(([rack, nodes]) => {
      const about = () => (rack ? `in rack ${fmt.plain(rack)}` : "has left the fleet");
      return nodes.map((node) => entry("node", node, fmt.plain(node), about));
    }),
    ...incidents.map(([id, headline, at]) => entry("incident", id, headline, () => `${id} · ${fmt.time(at).slice(0, 16)}`)),
  ];
}

// Whether a name is in a host list such as r004-n[01-03,07],login1. It is never expanded, so it may be vast.
function inHostList(list) {
  const patterns = list.split(/[,\s]+(?![^[]*\])/).map((pattern) => pattern.split(/\[([^\]]*)\]/));
  const inRange = (digits, range) => {
    const [low, high = low] = range.split("-").map((end) => end.trim());
    return +digits >= +low && +digits <= +high && digits === String(+digits).padStart(low.length, "0");
  };
  // Text and ranges take turns.
  const fits = (name, [text, ranges, ...rest]) => {
    if (ranges === undefined || !name.startsWith(text)) return ranges === undefined && name === text;
    const after = name.slice(text.length);
    return [.../^\d{0,15}/.exec(after)[0]].some((_, last) => {
      const digits = after.slice(0, last + 1);
      return ranges.split(",").some((range) => inRange(digits, range)) && fits(after.slice(last + 1), rest);
    });
  };
  return (name) => patterns.some((parts) => fits(name, parts));
}

// An incident's id is its commit's number, a dot and more. The number alone will do.
const isIncidentOf = (number, id) => id.startsWith(`${number}.`);

async function wholeIncidentId(id) {
  if (!/^\d+$/.test(id)) return id;
  return (await get("incidents")).rows.find((row) => isIncidentOf(id, row.id))?.id ?? id;
}

function matchesOf(text) {
  const lower = text.toLowerCase();
  const [ranks, numbered] = [[[], [], [], []], []];
  for (const entry of search.entries) {
    const at = entry.lower.indexOf(lower);
    if (entry.name === text || entry.id === text) ranks[0].push(entry);
    else if (entry.kind === "incident" && isIncidentOf(text, entry.id)) numbered.push(entry);
    else if (at >= 0) ranks[entry.lower === lower ? 1 : at === 0 && entry.kind !== "incident" ? 2 : 3].push(entry);
  }
  const exact = [...ranks[0], ...ranks[1]];
  const namesIt = (entry) => entry.kind === "incident" && entry.lower.split(/[\s,:]+/).includes(lower);
  if (exact.length) return [...exact, ...numbered, ...ranks[3].filter(namesIt)];
  const listed = /[[,]/.test(text) && inHostList(lower);
  const isListed = (entry) => ["node", "rack"].includes(entry.kind) && listed(entry.lower);
  return [...new Set([...numbered, ...(listed ? search.entries.filter(isListed) : []), ...ranks.flat()])];
}

async function loadNames() {
  if (search.loading || !present.now || search.seq === present.now.seq) return;
  const { seq } = present.now;
  search.loading = true;
  try {
    Object.assign(search, { entries: searchEntries(await get("names")), seq });
  } catch (error) {
    if (!(error instanceof Unanswered)) throw error; // which the notice at the top tells of
  } finally {
    search.loading = false;
  }
  if (document.activeElement !== byId("find")) return;
  showMatches();
  if (search.going) goToMatch(search.chosen);
}

function showMatches() {
  const [field, text] = [byId("find"), byId("find").value.trim()];
  const all = text && search.entries ? matchesOf(text) : [];
  search.matches = all.slice(0, MOST_MATCHES);
  search.chosen = Math.max(Math.min(search.chosen, search.matches.length - 1), 0);
  const option = ({ kind, name, about }, index) =>
    el(
      "li",
      { id: `match-${index}`, role: "option", "aria-selected": index === search.chosen, onclick: () => goToMatch(index) },
      [el("span.kind", kind), el("b", { title: name }, name), el("span.about", about())],
    );
  const note =
    all.length > MOST_MATCHES ? `${fmt.number(all.length - MOST_MATCHES)} more. Type more of the name.`
    : all.length ? ""
    : search.loading ? "Searching…"
    : search.entries ? "No job, node, rack or incident has this name."
    : "The names could not be loaded.";
  patch(byId("found"), search.matches.map(option), note && el("li.quiet", { role: "option", "aria-disabled": true }, note));
  byId("found").hidden = !text;
  field.setAttribute("aria-expanded", Boolean(text));
  field.setAttribute("aria-activedescendant", all.length ? `match-${search.chosen}` : "");
  byId(`match-${search.chosen}`)?.scrollIntoView({ block: "nearest" });
  if (text && !all.length) announce(note);
}

function goToMatch(index) {
  const match = search.matches[index];
  search.going = search.loading; // Enter came before the newest names
  if (!match || search.going) return;
  byId("view").focus({ preventScroll: true });
  location.hash = href(match.kind, match.id);
}

function onSearchKey(event) {
  const [way, count] = [{ ArrowDown: 1, ArrowUp: -1 }[event.key], search.matches.length];
  if (event.isComposing) return;
  if (event.key === "Enter") goToMatch(search.chosen);
  if (event.key === "Escape") byId("view").focus({ preventScroll: true });
  if (way && count) {
    event.preventDefault();
    search.chosen = (search.chosen + way + count) % count;
    showMatches();
  }
}

function onSearchChange() {
  Object.assign(search, { chosen: 0, going: false });
  if (!search.entries) loadNames();
  showMatches();
}

byId("find").addEventListener("focus", loadNames);
byId("find").addEventListener("keydown", onSearchKey);
byId("find").addEventListener("input", onSearchChange);
byId("find").addEventListener("blur", () => {
  if (document.activeElement === byId("find")) return; // it is the window that lost the focus
  Object.assign(search, { going: false });
  byId("find").value = "";
  showMatches();
});
byId("found").addEventListener("mousedown", (event) => event.preventDefault()); // keeps the focus in the field
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input[type=text]")) return;
  event.preventDefault();
  byId("find").focus();
});
