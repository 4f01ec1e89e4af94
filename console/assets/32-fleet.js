// The Fleet view, and the view of one rack.

const FEW = { needs: 3, queue: 4, running: 8 };
const MOST_PAST_JOBS = 200;
const STATE_TONES = { stalled: "warn", degraded: "bad", hung: "bad" };
const GRAVE_NEEDS = ["backend_silent", "breaker_tripped", "rack_incident", "job_lost", "job_hung", "job_degraded"];

view("", drawFleet, { every: 100 });
view("rack", drawRackView, { every: 100 });

async function drawFleet({ query }) {
  const moment = await askedMoment(query);
  const { now } = present;
  const cells = [...moment.fleet.racks.values()].map((rack) => rack.cells).join("");
  const { queue, running } = moment.past ? jobsThen(moment.fleet) : now;
  const size = `${fmt.counted(moment.fleet.racks.size, "rack")}, ${fmt.counted(cells.length, "node")}`;
  return {
    title: "Fleet",
    past: moment.past ? moment.at : null,
    body: [
      el("h1.unseen", "Fleet"),
      haltedPools(moment),
      fleetFigures(moment, cells, queue, running),
      el(
        "div.fleet",
        el("div.urgent", needsCard(moment), warningsCard(moment), queueCard(queue, moment)),
        el("div.racks", card(["Racks", el("span.quiet", size), pastBadge(moment), legend(cells)], timeControl(moment), rackMap(moment))),
        el("div.rest", runningCard(running), poolsCard(moment)),
      ),
    ],
  };
}

const total = (some) => some.rows.length + some.more;
const pastBadge = ({ past, at }) => past && badge(`${fmt.duration(present.now.at - at)} ${SAVED ? "before the end" : "ago"}`, "warn");
const thePresent = () => (present.now.live && !SAVED ? "now" : "at the end of the log");

// A card of what only the present has. Beside an earlier moment, it says so and looks apart.
function presentCard({ past }, [name, ...beside], ...children) {
  const made = card([past ? `${name} ${thePresent()}` : name, ...beside], ...children);
  if (!past) return made;
  return el("div.of-the-present", { key: name }, made);
}

function haltedPools({ past }) {
  const halted = present.now.pools.filter((pool) => pool.note);
  const line = (pool) => el("p", past && el("b", `As it is ${thePresent()}: `), withCode(pool.note));
  return halted.length > 0 && el("div.notice", { id: "halted", key: "halted" }, halted.map(line));
}

function warningsCard(moment) {
  const { pools } = present.now;
  const named = (pool) => pools.length > 1 && el("span.quiet", ` (pool ${fmt.plain(pool.name)})`);
  const items = pools.flatMap((pool) => pool.warnings.map((text) => el("li", text, named(pool))));
  return items.length > 0 && presentCard(moment, ["Warnings"], el("ul.list", { id: "warnings" }, items));
}

// The tape has the jobs of the past, but not their reasons or their order in the queue.
function jobsThen(fleet) {
  const rows = [...fleet.jobs].map(([id, job]) => ({ id, name: job.name, state: job.state, nodes: job.size }));
  const some = (own) => ({ rows: own.slice(0, MOST_PAST_JOBS), more: Math.max(own.length - MOST_PAST_JOBS, 0) });
  const troubleFirst = (a, b) => (a.state === "running") - (b.state === "running") || b.nodes - a.nodes;
  return {
    queue: some(rows.filter((job) => job.state === "queued")),
    running: some(rows.filter((job) => job.state !== "queued").sort(troubleFirst)),
  };
}

function fleetFigures({ fleet, past, at }, cells, queue, running) {
  const { now } = present;
  const counts = cellCounts(cells);
  const sum = (kinds) => [...kinds].reduce((count, cell) => count + counts.get(cell), 0);
  const outKinds = [...CELLS.keys()].filter((cell) => CELLS.get(cell).out && counts.get(cell)).reverse();
  const oldest = !past && queue.rows.length && Math.min(...queue.rows.map((job) => job.submitted_at));
  const goodput = now.goodput ?? now.unmeasured_goodput;
  const basis = goodput === null ? "no job has run" : now.goodput === null ? "assumed: no steps seen" : "of watched jobs, overall";
  const marked = clock.version?.startsWith(`${now.first_at},`);
  // An id starts with the number of its commit. Times would not do, as commits may share one.
  const begun = () => clock.incidents.filter((incident) => parseInt(incident.id) <= fleet.seq).length;
  const incidents = !past ? now.incidents : marked ? begun() : null;
  return figures([
    past
      ? ["Goodput", "–", "not kept for the past"]
      : ["Goodput", el("a", { href: href("trends") }, fmt.share(goodput)), basis],
    ["Nodes in use", fmt.share(cells ? sum("Jj*%:") / cells.length : null), `${fmt.number(sum("Jj*%:"))} nodes, ${fmt.counted(total(running), "job")}`],
    ["Queue", fmt.number(total(queue)), oldest ? `the oldest is ${fmt.duration(at - oldest)} old` : total(queue) ? "waiting then" : "no job waits"],
    ["Spares", fmt.number(sum("+=j:")), `${fmt.number(sum("j:"))} lent, ${fmt.number(sum("."))} more idle`],
    ["Out of service", fmt.number(sum(outKinds)), outKinds.map((cell) => `${fmt.number(counts.get(cell))} ${CELLS.get(cell).name}`).join(", ") || "all nodes are healthy"],
    [
      "Incidents",
      el("a", { href: href("incidents") }, fmt.number(incidents)),
      `in ${fmt.duration(at - now.first_at)} of log${past ? ", up to then" : ""}`,
    ],
  ]);
}

const unfolded = new Set();

// The first few of a bounded list, with a button for the others.
function shortList(name, some, item) {
  const open = unfolded.has(name) || some.rows.length <= FEW[name];
  const onclick = () => (unfolded.delete(name) || unfolded.add(name), redraw());
  return [
    el("ul.list", { id: name }, (open ? some.rows : some.rows.slice(0, FEW[name])).map(item)),
    open && some.more > 0 && el("p.quiet", `${fmt.number(some.more)} more are not shown.`),
    some.rows.length > FEW[name] &&
      el("button.unfold", { type: "button", "aria-expanded": open, "aria-controls": name, onclick }, open ? "Show fewer" : `Show ${fmt.number(some.rows.length - FEW[name])} more`),
  ];
}

// Sentences have their commands in backticks.
const withCode = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", part) : part));

function needsCard(moment) {
  const { attention, acute, at } = present.now;
  const item = (need) =>
    el(
      "li.need",
      { key: need.id, class: need.mended ? "mended" : GRAVE_NEEDS.includes(need.kind) ? "bad" : "warn" },
      el(
        "div.line",
        el("a.name", { href: need.link.startsWith("#") ? need.link : "#/" }, need.title),
        need.mended && badge("mended", "good"),
        el("span.quiet", { title: `Since ${fmt.time(need.since)} UTC` }, fmt.duration(at - need.since)),
      ),
      need.deadline && el("p.deadline", need.deadline),
      el("details", el("summary", withCode(need.todo || need.happened)), el("p", withCode([need.happened, need.affects, need.done].join(" ")))),
      need.command && !need.mended && command(need.command),
    );
  return presentCard(
    moment,
    [
      "Needs a person",
      acute > 0 && badge(fmt.number(acute), "bad"),
      SAVED && !moment.past && el("span.quiet", thePresent()),
    ],
    !acute && el("p.calm", "Nothing does."),
    total(attention) > 0 && shortList("needs", attention, item),
  );
}

function queueCard(queue, { at }) {
  const item = (job) =>
    el(
      "li",
      { key: job.id },
      el("div.line", link("job", job.id, job.name), el("span.quiet", { title: job.size }, fmt.counted(job.nodes, "node"), job.submitted_at && ` · ${fmt.duration(at - job.submitted_at)}`)),
      job.reason && el("p.reason", { title: job.reason }, withCode(job.reason)),
    );
  const count = total(queue);
  return card(["Queue", count > 0 && badge(fmt.number(count))], count ? shortList("queue", queue, item) : el("p.empty", "No job waits."));
}

function runningCard(running) {
  const item = (job) => {
    const [light, dim] = [() => lightJob(job.id), () => lightJob(null)];
    const about = [job.step && `step ${fmt.number(job.step)}`, fmt.counted(job.nodes, "node")].filter(Boolean).join(" · ");
    return el(
      "li",
      { key: job.id, onpointerenter: light, onpointerleave: dim, onfocusin: light, onfocusout: dim },
      el("div.line", glyph("J", hueOf(job.id)), link("job", job.id, job.name), job.state !== "running" && badge(job.state, STATE_TONES[job.state]), el("span.quiet", { title: job.racks }, about)),
      job.state !== "running" && job.reason && el("p.reason", { title: job.reason }, withCode(job.reason)),
    );
  };
  const count = total(running);
  return card(["Jobs on nodes", count > 0 && badge(fmt.number(count))], count ? shortList("running", running, item) : el("p.empty", "No job has nodes."));
}

function poolsCard(moment) {
  const { pools } = present.now;
  const item = (pool) =>
    el(
      "li",
      { key: pool.name },
      el("div.line", el("b.name", fmt.plain(pool.name)), badge(pool.mode), el("span.quiet", `${fmt.counted(pool.racks, "rack")}, ${fmt.counted(pool.nodes, "node")}`)),
    );
  return pools.length > 0 && presentCard(moment, ["Pools"], el("ul.list", pools.map(item)));
}

async function drawRackView({ id, query }) {
  const moment = await askedMoment(query);
  const { fleet } = moment;
  const [rack, layout] = [fleet.racks.get(id), fleet.layouts.get(id)];
  if (id === null || (!rack && !moment.past)) return missing("rack", id);
  const title = `Rack ${fmt.plain(id)}`;
  const about = rack && el("span.quiet.name", `${layout.hosts} · pool ${fmt.plain(layout.pool)}`);
  const back = el("a.back", { href: href("", null, moment.query) }, "All racks");
  const columns = [
    { title: "Incident", cell: (row) => link("incident", row.id, row.headline), wide: true },
    { title: "Began (UTC)", cell: (row) => fmt.time(row.began_at), value: (row) => row.began_at },
    { title: "Jobs hit", cell: (row) => row.fates.join(", "), wide: true },
    { title: "GPU-hours lost", cell: (row) => fmt.number(row.lost_gpu_hours), value: (row) => row.lost_gpu_hours, number: true },
  ];
  const incidents = clock.incidents.filter((incident) => incident.rack === id);
  const order = { sort: "Began (UTC)", descending: true, key: (row) => row.id };
  return {
    title,
    past: moment.past ? moment.at : null,
    body: [
      heading(title, rack?.note && badge(rack.note, rack.note === "incident" ? "bad" : "warn"), about, pastBadge(moment), back),
      card(null, timeControl(moment, id), el("div.columns.one-rack", drawRack(fleet, id), rack && rackTable(fleet, id))),
      incidents.length > 0 && presentCard(moment, ["Incidents"], table("rack incidents", columns, incidents, order)),
    ],
  };
}
