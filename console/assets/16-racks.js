// Drawings of a rack. Each state has a shape of its own, so colour only repeats it.
//
//   drawRack(await fleetAt(seq), "r01", {marks: new Map([["r01n03", ["failed", "bad"]]]), jobs: [id]})
//
// That is the large drawing, which fills its parent's width (300 px or more), and in which each node is a link.
// `marks` gives nodes a label and a tone. With `jobs`, other jobs are grey. `rackTable(moment, name)` says the
// same in host lists, and `legend(cells)` explains the shapes in a string of cells.

// Paths within a square of 10, from its corner.
const SQUARE = "m1.9 1h6.2q.9 0 .9.9v6.2q0 .9-.9.9h-6.2q-.9 0-.9-.9v-6.2q0-.9.9-.9z";
const RING = "m5 2.2a2.8 2.8 0 1 0 .01 0z";
const DISC = "m5 1a4 4 0 1 0 .01 0z";
// `shapes` are classes of 16-racks.css with their paths. The class "job" takes the colour of the node's job.
const CELLS = new Map([
  ["J", { name: "job", shapes: { job: SQUARE } }],
  ["%", { name: "shared", shapes: { job: "m1 1h7l-7 7zm8 1v7h-7z" } }],
  ["*", { name: "foreign job", shapes: { job: "m1 1h8v2h-8zm0 3h8v2h-8zm0 3h8v2h-8z" } }],
  ["j", { name: "lent spare", shapes: { job: DISC } }],
  [":", { name: "shared lent spare", shapes: { job: "m4.4 1a4.05 4.05 0 0 0 0 8zm1.2 0a4.05 4.05 0 0 1 0 8z" } }],
  ["+", { name: "spare", shapes: { spare: RING } }],
  ["=", { name: "standby", shapes: { spare: `${RING}m-1.3 2.8h2.6` } }],
  [".", { name: "idle", shapes: { idle: SQUARE } }],
  ["#", { name: "held", shapes: { idle: SQUARE, held: "m5 2.2l2.8 2.8-2.8 2.8-2.8-2.8z" } }],
  ["-", { name: "unusable", shapes: { idle: SQUARE, held: "m2.5 4.3h5v1.4h-5z" } }],
  ["^", { name: "proving", out: true, shapes: { doubt: "m2.3 1.8h5.4l-5.4 6.4h5.4z" } }],
  ["?", { name: "suspect", out: true, shapes: { doubt: "m5 1.9l3.5 6.3h-7z" } }],
  ["~", { name: "draining", out: true, shapes: { drain: "m.8 1.3h8.4l-4.2 7.9z" } }],
  ["!", { name: "failed", out: true, shapes: { failed: "m1.5 .5h7q1 0 1 1v7q0 1-1 1h-7q-1 0-1-1v-7q0-1 1-1z", cross: "m3 3l4 4m0-4l-4 4" } }],
]);
const HUES = 9;
const MOST_HUES_KEPT = 50_000;
const hues = new Map();

// Colours are dealt in turn, so that neighbours differ. A job keeps its own for as long as the page is open.
function hueOf(job, neighbours = []) {
  if (!hues.has(job)) {
    if (hues.size > MOST_HUES_KEPT) hues.clear();
    const taken = new Set(neighbours.map((other) => hues.get(other)));
    const turns = Array.from({ length: HUES }, (_, step) => (hues.size + step) % HUES);
    hues.set(job, turns.find((hue) => !taken.has(hue)) ?? turns[0]);
  }
  return `hue${hues.get(job)}`;
}

const nodesAcross = (count) => Math.max(Math.min(Math.ceil(Math.sqrt(2 * count)), count), 1);

function nodesIn(moment, name) {
  const rack = moment.racks.get(name);
  const nodes = (moment.layouts.get(name)?.nodes ?? []).map((node, index) => {
    return { name: node, cell: rack.cells[index], why: rack.why[index] ?? "", jobs: [] };
  });
  const jobs = Object.keys(rack.jobs);
  for (const job of jobs) {
    hueOf(job, jobs);
    for (const index of rack.jobs[job]) nodes[index].jobs.push(job);
  }
  return nodes;
}

function nodeInWords(moment, { name, cell, jobs, why }) {
  const state = cell === "J" ? "" : CELLS.get(cell).name;
  const parts = [state, jobs.map((job) => moment.jobName(job)).join(", "), why];
  return `${fmt.plain(name)}: ${parts.filter(Boolean).join(" · ")}`;
}

function glyph(cell, hue = "hue0") {
  const path = ([kind, d]) => svg("path", { class: kind, d: `M0 0${d}` });
  const shapes = Object.entries(CELLS.get(cell).shapes);
  return svg("svg.glyph", { class: hue, viewBox: "0 0 10 10", "aria-hidden": true }, shapes.map(path));
}

function cellCounts(cells) {
  const counts = new Map([...CELLS.keys()].map((cell) => [cell, 0]));
  for (const cell of cells) counts.set(cell, counts.get(cell) + 1);
  return counts;
}

function legend(cells) {
  const item = ([cell, count]) => el("li", { key: cell }, glyph(cell), CELLS.get(cell).name, el("b", fmt.number(count)));
  return el("ul.legend", { "aria-label": "Nodes by state" }, [...cellCounts(cells)].filter(([, n]) => n).map(item));
}

// The small drawing, in a few paths. A job's nodes in a row are one bar, which has its name if `letters` fit a node.
function rackPicture(moment, name, across, letters) {
  const nodes = nodesIn(moment, name);
  const [paths, labels, seams] = [new Map(), new Map(), []];
  const add = (kind, job, d) => {
    const key = kind === "job" ? ` ${job}` : kind;
    if (!paths.has(key)) paths.set(key, { class: kind, d: "", ...(kind === "job" && jobAttributes(job)) });
    paths.get(key).d += d;
  };
  for (let index = 0, run; index < nodes.length; index += run) {
    const { cell, jobs: [job] } = nodes[index];
    const [x, y] = [(index % across) * 10, Math.floor(index / across) * 10];
    const goesOn = (next) => next % across && nodes[next]?.cell === "J" && nodes[next].jobs[0] === job;
    for (run = 1; cell === "J" && goesOn(index + run); ) run++;
    if (cell === "J") {
      add("job", job, `M${x} ${y}${SQUARE.replaceAll(/(?<=h-?)6\.2/g, run * 10 - 3.8)}`);
      for (let seam = 1; letters && seam < run; seam++) seams.push(`M${x + seam * 10} ${y + 1}v8`);
      if (run > (labels.get(job)?.run ?? 0)) labels.set(job, { x, y, run });
    } else {
      for (const [kind, d] of Object.entries(CELLS.get(cell).shapes)) add(kind, job, `M${x} ${y}${d}`);
    }
  }
  const label = ([job, { x, y, run }]) => {
    const [text, room] = [[...moment.jobName(job)], Math.floor((run - 0.4) * letters)];
    const cut = text.length > room ? `${text.slice(0, room - 1).join("")}…` : text.join("");
    return room > 3 || text.length <= room ? svg("text", { x: x + 2.4, y: y + 5, "font-size": 17 / letters }, cut) : null;
  };
  return svg(
    "svg",
    { viewBox: `0 0 ${across * 10} ${Math.ceil(nodes.length / across) * 10}`, "aria-hidden": true },
    [...paths.values()].map((attributes) => svg("path", attributes)),
    seams.length > 0 && svg("path.seam", { d: seams.join("") }),
    letters > 0 && [...labels].map(label),
  );
}

const jobAttributes = (job) => ({ class: `job ${hueOf(job)}`, "data-job": job });

function drawRack(moment, name, { marks = new Map(), jobs = null } = {}) {
  if (!moment.racks.has(name)) return el("p.empty", `Rack ${fmt.plain(name)} is not in the fleet at this moment.`);
  const nodes = nodesIn(moment, name);
  const shared = sharedStart(nodes.map((node) => node.name));
  const box = (node) => {
    const [mark, tone] = marks.get(node.name) ?? [];
    const job = node.jobs.find((each) => !jobs || jobs.includes(each));
    const words = nodeInWords(moment, node) + (mark ? ` (${mark})` : "");
    const names = node.jobs.map((each) => moment.jobName(each)).join(", ");
    const { name: state, out } = CELLS.get(node.cell);
    const classes = [job ? hueOf(job) : "grey", node.jobs.length && !out && "busy", mark && `marked ${tone ?? ""}`];
    return el(
      "a.node",
      { key: node.name, class: classes.filter(Boolean).join(" "), href: href("node", node.name), title: words, "aria-label": words },
      el("span", glyph(node.cell, null), el("b", fmt.plain(node.name.slice(shared)))),
      el("small", out ? state : names || state),
      mark && el("em", mark),
    );
  };
  const style = { "--across": Math.min(nodesAcross(nodes.length), 6) };
  return el("div.rack", { style, role: "group", "aria-label": `Rack ${fmt.plain(name)}` }, nodes.map(box));
}

// How much of their start these names can do without, as they differ at the end.
function sharedStart(names) {
  if (names.length < 2 || names.every((name) => name.length <= 4)) return 0;
  let length = 0;
  while (names.every((name) => length < name.length - 1 && name[length] === names[0][length])) length++;
  return names[0].slice(0, length).replace(/[a-z]?\d*$/i, "").length;
}

function rackTable(moment, name) {
  const groups = [...grouped(nodesIn(moment, name), (node) => JSON.stringify([node.cell, node.jobs, node.why])).values()];
  const hosts = (nodes) => (nodes.length > 1 ? el("span.name", fmt.hosts(nodes.map((node) => node.name))) : link("node", nodes[0].name));
  const state = ([{ cell, jobs }]) => el("span.state", glyph(cell, jobs.length ? hueOf(jobs[0]) : null), CELLS.get(cell).name);
  const use = ([{ jobs, why }]) => [
    jobs.map((job, index) => [index > 0 && ", ", link("job", job, moment.jobName(job))]),
    jobs.length > 0 && why && " · ",
    why,
  ];
  const columns = [
    { title: "Nodes", cell: hosts, wide: true },
    { title: "Count", cell: (nodes) => nodes.length, number: true },
    { title: "State", cell: state },
    { title: "Job or reason", cell: use, wide: true },
  ];
  return table("rack", columns, groups, { key: (nodes) => nodes[0].name });
}
