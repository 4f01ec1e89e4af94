// The time control. The address holds the moment: `?at=` a commit's number or a time, and nothing for the present.

const SLIDER_STEPS = 1000;
const MARK_PLACES = 160;
const MARKS_EVERY_MS = 3000;
const DRAG_EVERY_MS = 110; // Safari allows a page 100 changes of its address in 10 s
const AGO = { s: 1, m: 60, min: 60, h: 3600, d: 86400 };
const HOW_TO_WRITE_A_TIME = "Write a time in UTC such as 2027-01-05 14:22:07 or 14:22, a time ago such as 2h, or a commit's number.";
const clock = { incidents: [], version: null, loading: 0, loadedAt: -Infinity, dragging: false, dragTimer: 0, steppedAt: 0, moves: Promise.resolve() };

// {seq} or {at}, or null if it is neither. A time of day is on the day of `near`.
function parseMoment(typed, near) {
  const text = typed.trim().replace(/\s*UTC$/i, "");
  if (/^#?\d{1,15}$/.test(text)) return { seq: Number(text.replace("#", "")) };
  const ago = /^(\d+(?:\.\d+)?) ?(s|min|m|h|d)(?: ago)?$/.exec(text);
  if (ago) return { at: Math.max(present.now.at - ago[1] * AGO[ago[2]], 0) };
  const parts = /^(\d{4}-\d\d-\d\d)?[T ]?(?:(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|[+-]\d\d:\d\d)?)?$/.exec(text);
  if (!parts || !(parts[1] || parts[2])) return null;
  const [, day = fmt.time(near).slice(0, 10), hour = "0", rest = ":00", zone = "Z"] = parts;
  const at = Date.parse(`${day}T${hour.padStart(2, "0")}${rest}${zone}`) / 1000;
  // Date.parse takes 30 February for a day in March.
  return Number.isNaN(at) || !fmt.time(Date.parse(day) / 1000).startsWith(day) ? null : { at };
}

const inAddress = ({ seq, at }) => seq ?? new Date(at * 1000).toISOString().replace(".000", "");

// What the address asks for: {fleet, at, past, query, problem}. `query` carries the moment on to a link.
async function askedMoment(query) {
  const { now, fleet } = present;
  const text = query.get("at");
  const asked = text && parseMoment(text, now.at);
  if (!asked || asked.seq > fleet.seq || asked.at > now.at) {
    const problem = text && (asked ? "The log ends before that moment, so this is its end." : HOW_TO_WRITE_A_TIME);
    return { fleet, at: now.at, past: false, query: {}, problem };
  }
  const then = await ("seq" in asked ? fleetAt(asked.seq) : fleetAtTime(asked.at));
  return { fleet: then, at: asked.at ?? Math.max(then.at, now.first_at), past: true, query: { at: text } };
}

// Moves are made in turn, each from where the last one ended, so that none of a quick series is lost.
function moveInTime(find) {
  const move = async () => {
    const at = await find(await askedMoment(route().query));
    if (at !== undefined) await setQuery({ at });
  };
  clock.moves = clock.moves.then(move).catch((error) => error instanceof Unanswered || reportError(error));
}

const stepCommit = (way) => moveInTime(async ({ fleet, past }) => {
  const seq = await changeBeside(fleet.seq + (way < 0 && !past && fleet.at < present.now.at), way);
  return seq ?? (way > 0 ? null : undefined);
});

const faultCommit = async (incident) => (await get("incident", incident.id))?.moments.at.seq;

const stepIncident = (way) => moveInTime(async ({ fleet, at, past }) => {
  await loadIncidentMarks();
  const begun = clock.incidents.findLastIndex((incident) => incident.began_at <= at);
  for (let index = way > 0 ? Math.max(begun, 0) : begun; clock.incidents[index]; index += way) {
    const seq = await faultCommit(clock.incidents[index]);
    if (way > 0 ? seq > fleet.seq : seq < fleet.seq + !past) return seq;
  }
  announce(`There is no ${way > 0 ? "later" : "earlier"} incident.`);
});

// The marks change with a new incident. A rack's view also has their costs, which any commit may change.
function incidentsVersion() {
  const { first_at: first, incidents, seq } = present.now;
  return [first, incidents, route().kind === "rack" && seq].join();
}

async function loadIncidentMarks() {
  const version = incidentsVersion();
  if (clock.version === version) return;
  const { rows } = await get("incidents");
  Object.assign(clock, { version, incidents: [...rows].sort((a, b) => a.began_at - b.began_at) });
}

// The map does not wait for the marks, as a long log has many.
function refreshIncidentMarks() {
  if (clock.version === incidentsVersion() || clock.loading) return;
  clock.loading = setTimeout(async () => {
    await loadIncidentMarks().catch((error) => error instanceof Unanswered || reportError(error));
    Object.assign(clock, { loading: 0, loadedAt: performance.now() });
    if (!connection.problem) redrawSoon();
  }, Math.max(clock.loadedAt + MARKS_EVERY_MS - performance.now(), 0));
}

function shareOfLog(at) {
  const { first_at: first, at: last } = present.now;
  return last > first ? Math.min(Math.max((at - first) / (last - first), 0), 1) : 1;
}

function incidentMarks(rack) {
  const own = clock.incidents.filter((incident) => !rack || incident.rack === rack);
  const places = grouped(own, (incident) => Math.round(shareOfLog(incident.began_at) * MARK_PLACES));
  const most = Math.max(...[...places.values()].map((here) => here.length), 2);
  return [...places.values()].map((here) => {
    const worst = here.reduce((one, other) => (other.lost_gpu_hours > one.lost_gpu_hours ? other : one));
    return el("i", {
      class: here.some((incident) => incident.jobs.length) ? "bad" : null,
      style: { left: `${(100 * shareOfLog(worst.began_at)).toFixed(2)}%`, "--tall": (here.length / most).toFixed(2) },
      title: `${fmt.time(worst.began_at)} ${worst.headline}${here.length > 1 ? `, and ${here.length - 1} more` : ""}`,
      onclick: () => moveInTime(() => faultCommit(worst)),
    });
  });
}

function onSlide() {
  clock.dragTimer ||= setTimeout(() => {
    const [{ first_at: first, at: last }, share] = [present.now, slider.value / SLIDER_STEPS];
    clock.dragTimer = 0;
    if (slider.isConnected) setQuery({ at: share < 1 ? inAddress({ at: first + share * (last - first) }) : null });
  }, DRAG_EVERY_MS);
}

function onSliderKey(event) {
  const way = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 }[event.key];
  if (!way || event.altKey || event.metaKey) return;
  event.preventDefault();
  if (event.repeat && event.timeStamp < clock.steppedAt + DRAG_EVERY_MS) return;
  clock.steppedAt = event.timeStamp;
  (event.shiftKey ? stepIncident : stepCommit)(way);
}

function onTimeKey(event) {
  if (event.key !== "Enter") return;
  moveInTime(({ at }) => {
    const asked = parseMoment(timeField.value, at);
    if (asked || !timeField.value.trim()) return asked && inAddress(asked);
    timeField.setCustomValidity(HOW_TO_WRITE_A_TIME);
    timeField.reportValidity();
  });
}

// These two are made once, and keep what a person is doing to them.
const slider = el("input", {
  keep: true, id: "slider", type: "range", max: SLIDER_STEPS, oninput: onSlide, onkeydown: onSliderKey,
  "aria-label": "Time. Arrow keys step by commit, and with Shift by incident.",
  onpointerdown: () => (clock.dragging = true),
});
const timeField = el("input", {
  keep: true, id: "time", type: "text", autocomplete: "off", spellcheck: "false", title: HOW_TO_WRITE_A_TIME,
  "aria-label": "Time in UTC, or a commit's number", onkeydown: onTimeKey,
  oninput: () => timeField.setCustomValidity(""),
  onfocus: () => timeField.select(),
  onblur: () => (timeField.setCustomValidity(""), redrawSoon()),
});
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (clock.dragging = false));

function timeControl({ fleet, at, past, problem }, rack = null) {
  const { now } = present;
  refreshIncidentMarks();
  if (!clock.dragging && !clock.dragTimer) slider.value = Math.round(shareOfLog(at) * SLIDER_STEPS);
  if (document.activeElement !== timeField) timeField.value = fmt.time(at);
  slider.setAttribute("aria-valuetext", past ? `${fmt.time(at)} UTC, commit ${fleet.seq}` : "The end of the log");
  const button = (name, d, onclick, off) =>
    el(
      "button",
      { type: "button", title: name, "aria-label": name, "aria-disabled": off, onclick: off ? null : onclick },
      svg("svg", { viewBox: "0 0 12 12", "aria-hidden": true }, svg("path", { d })),
    );
  return el(
    "div.time",
    { key: "time", role: "group", "aria-label": "Time", class: past ? "past" : null },
    el(
      "div.steps",
      button("Previous incident", "M6 2L2 6l4 4M10 2L6 6l4 4", () => stepIncident(-1), !now.incidents),
      button("Previous commit", "M8 2L4 6l4 4", () => stepCommit(-1), false),
      button("Next commit", "M4 2l4 4-4 4", () => stepCommit(1), !past),
      button("Next incident", "M2 2l4 4-4 4M6 2l4 4-4 4", () => stepIncident(1), !now.incidents || !past),
    ),
    el(
      "div.track",
      el("div.marks", { "aria-hidden": true }, incidentMarks(rack)),
      slider,
      el("div.ends", el("span", fmt.time(now.first_at).slice(0, 16)), el("span", { id: "commit" }, `commit ${fleet.seq}`)),
    ),
    el("label.when", timeField, el("span", "UTC")),
    el(
      "button",
      { id: "live", type: "button", "aria-disabled": !past && !problem, onclick: () => moveInTime(() => null) },
      now.live && !SAVED ? "Go live" : "To the end",
    ),
    problem && el("p.notice", problem),
  );
}
