"use strict";
// Names come from users, so they reach the page only as text nodes or canvas text.

const byId = (id) => document.getElementById(id);
const { times, waiting, means, racks, jobs, layouts } = JSON.parse(byId("data").textContent);
const slider = byId("slider");
const map = byId("map");
const STATES = {
  J: "job", j: "lent spare", "*": "foreign job", "+": "spare", ".": "idle",
  "#": "held", "~": "draining", "?": "suspect", "^": "proving", "!": "failed",
};

let chosen = 0;
let views = [];
let painted = [];
let floor, colours, sprites, counters, cursors;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

const stamp = (at) => new Date(at * 1000).toISOString().slice(0, 19).replace("T", " ");

// The frames

function viewAt(rack, frame) {
  const change = rack.changes.findLast(([since]) => since <= frame);
  if (!change || change.length === 1) return null; // the rack is not in the fleet
  const [since, layout, cells, slots, own, note] = change;
  return { since, nodes: layouts[layout], cells, slots, own, note };
}

const jobOn = (view, node) => (view.slots[node] ? jobs[view.own[view.slots[node] - 1]] : "");

const letter = (slot) => (slot <= 26 ? String.fromCharCode(64 + slot) : "");

function frameFrom(at) {
  const frame = times.findIndex((time) => time >= at - 0.001);
  return frame < 0 ? times.length - 1 : frame;
}

// The map. Every state has a shape of its own, so colour only repeats it.

function sized(canvas, width, height) {
  canvas.width = Math.ceil(width * devicePixelRatio);
  canvas.height = Math.ceil(height * devicePixelRatio);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}

function glyph(state, size, blue = colours.main) {
  const canvas = element("canvas");
  const pen = sized(canvas, size, size);
  pen.scale(size / 16, size / 16);
  const fill = (path, colour) => {
    pen.fillStyle = colour;
    pen.fill(new Path2D(path));
  };
  const stroke = (path, colour, width) => {
    Object.assign(pen, { strokeStyle: colour, lineWidth: width });
    pen.stroke(new Path2D(path));
  };
  const [square, frame] = ["M0 0h16v16h-16z", "M.7 .7h14.6v14.6h-14.6z"];
  if (state === "J") fill(square, blue);
  if (state === "j") fill("M8 0a8 8 0 1 0 .01 0z", blue);
  if (state === "*") fill("M0 0h16v4h-16zM0 6h16v4h-16zM0 12h16v4h-16z", colours.idle);
  if (state === "+") stroke("M8 1.5a6.5 6.5 0 1 0 .01 0z", colours.main, 2);
  if (state === ".") stroke(frame, colours.idle, 1.2);
  if (state === "#") fill("M8 1l7 7-7 7-7-7z", colours.ink);
  if (state === "~") fill("M0 2h16l-8 13z", colours.warn);
  if (state === "?") stroke("M8 3l6 11h-12z", colours.warn, 2);
  if (state === "^") stroke("M3 2h10l-10 12h10z", colours.warn, 2);
  if (state === "!") {
    fill(square, colours.warn);
    stroke("M3 3l10 10M13 3l-10 10", colours.card, 2.6);
  }
  return canvas;
}

function plan(width) {
  const most = layouts.reduce((size, nodes) => Math.max(size, nodes.length), 1);
  const across = Math.ceil(Math.sqrt(most * 2));
  // The largest cells with which the whole fleet fits on a screen.
  for (let cell = 38; ; cell -= 1) {
    const pad = cell > 14 ? 8 : 4;
    const title = cell > 14 ? 20 : 13;
    const w = across * cell + 2 * pad;
    const caption = cell >= 20 ? 32 : 0;
    const h = Math.ceil(most / across) * cell + title + caption + 2 * pad;
    const columns = Math.max(1, Math.floor(width / w));
    const height = Math.ceil(racks.length / columns) * h;
    const fits = height <= (caption ? 480 : 720) && columns >= Math.min(racks.length, width > 600 ? 4 : 2);
    if (fits || cell === 9) return { across, cell, pad, title, caption, w, h, columns, width, height };
  }
}

function paintRack(index, view, faded) {
  const { pen, across, cell, pad, title, caption, w, h, columns } = floor;
  const [x, y] = [(index % columns) * w, Math.floor(index / columns) * h];
  const size = cell - (cell > 14 ? 3 : 1);
  pen.clearRect(x, y, w, h);
  if (index === chosen) {
    Object.assign(pen, { strokeStyle: colours.ink, lineWidth: 2 });
    pen.strokeRect(x + 1, y + 1, w - 2, h - 2);
  }
  pen.globalAlpha = faded || !view ? 0.2 : 1;
  pen.font = `${view?.note ? "bold " : ""}${title > 13 ? 13 : 10}px system-ui, sans-serif`;
  Object.assign(pen, { fillStyle: view?.note ? colours.warn : colours.ink, textAlign: "left" });
  const mark = view?.note ? "! " : "";
  let name = racks[index].name;
  // Racks' names differ at the end.
  while (name.length > 2 && pen.measureText(mark + name).width > w - 2 * pad) name = `…${name.slice(2)}`;
  pen.fillText(mark + name, x + pad, y + pad + title / 2 - 1);
  pen.textAlign = "center";
  for (let node = 0; view && node < view.cells.length; node++) {
    const left = x + pad + (node % across) * cell;
    const top = y + pad + title + Math.floor(node / across) * cell;
    const [state, slot] = [view.cells[node], view.slots[node]];
    pen.drawImage(sprites[state][slot % 2], left, top, size, size);
    if (caption && "Jj".includes(state)) {
      pen.fillStyle = slot % 2 ? colours.card : colours.ink;
      pen.fillText(letter(slot), left + size / 2, top + size / 2 + 1);
    }
  }
  if (caption && view) paintCaption(view, x + pad, y + h - pad - caption + 8, w - 2 * pad);
  pen.globalAlpha = 1;
}

function paintCaption(view, x, y, width) {
  const { pen } = floor;
  Object.assign(pen, { font: "11px system-ui, sans-serif", fillStyle: colours.quiet, textAlign: "left" });
  const rest = view.own.map((job, index) => `${letter(index + 1)} ${jobs[job]}`);
  for (const line of [0, 1]) {
    let text = rest.shift() ?? "";
    const more = (count) => (line && count ? `  +${count}` : "");
    const fits = (words, count) => pen.measureText(words + more(count)).width <= width;
    while (rest.length && fits(`${text}   ${rest[0]}`, rest.length - 1)) text += `   ${rest.shift()}`;
    while (text.length > 2 && !fits(text, rest.length)) text = `${text.slice(0, -2)}…`;
    pen.fillText(text + more(rest.length), x, y + line * 15);
  }
}

function matches(index, text) {
  const view = views[index];
  const names = [racks[index].name, ...(view ? [...view.nodes, ...view.own.map((job) => jobs[job])] : [])];
  return names.some((name) => name.toLowerCase().includes(text));
}

const sought = () => byId("find").value.trim().toLowerCase();

function describeRack() {
  const view = views[chosen];
  const rows = [];
  for (let node = 0; view && node < view.nodes.length; node++) {
    const [state, job] = [view.cells[node], jobOn(view, node)];
    const what = state === "J" ? job : STATES[state] + (job && `: ${job}`);
    if (rows.at(-1)?.what === what) rows.at(-1).last = view.nodes[node];
    else rows.push({ what, first: view.nodes[node] });
  }
  const lines = rows.map(({ first, last, what }) =>
    element("tr", element("td", last ? `${first} to ${last}` : first), element("td", what)),
  );
  const note = view ? view.note : "not in the fleet";
  const heading = element("h3", `Rack ${racks[chosen].name}${note && `: ${note}`}`);
  byId("rack").replaceChildren(heading, element("table", ...lines));
}

function draw() {
  const frame = slider.valueAsNumber;
  const text = sought();
  const counts = {};
  let found = 0;
  views = racks.map((rack) => viewAt(rack, frame));
  views.forEach((view, index) => {
    const faded = Boolean(text) && !matches(index, text);
    const look = `${view?.since} ${faded} ${index === chosen}`;
    if (painted[index] !== look) paintRack(index, view, faded);
    painted[index] = look;
    found += !faded;
    for (const state of view?.cells ?? "") counts[state] = (counts[state] ?? 0) + 1;
  });
  for (const state in STATES) counters[state].textContent = (counts[state] ?? 0).toLocaleString("en");
  const queue = `${waiting[frame].toLocaleString("en")} ${waiting[frame] === 1 ? "job waits" : "jobs wait"}`;
  byId("moment").textContent = `${stamp(times[frame])} UTC · ${queue}`;
  slider.setAttribute("aria-valuetext", byId("moment").textContent);
  byId("found").textContent = text && `In ${found} of ${racks.length} racks at this moment.`;
  for (const move of cursors) move(times[frame]);
  describeRack();
}

// The plots

function shape(parent, tag, attributes, text = "") {
  const made = document.createElementNS(parent.namespaceURI, tag);
  for (const name in attributes) made.setAttribute(name, attributes[name]);
  made.textContent = text;
  return parent.appendChild(made);
}

const percent = (share) => `${+(share * 100).toPrecision(3)}%`;

function axes(id, most, format) {
  const svg = byId(id).querySelector(".plot");
  svg.replaceChildren();
  const [left, right, bottom] = [46, svg.clientWidth - 6, svg.clientHeight - 22];
  const power = 10 ** Math.floor(Math.log10(most / 4));
  const step = [1, 2, power === 1 ? 3 : 2.5, 5, 10].find((each) => each * power * 4 >= most) * power;
  const steps = Math.ceil(most / step - 1e-9);
  const y = (value) => (bottom - (value / (steps * step)) * (bottom - 10)).toFixed(1);
  for (let tick = 0; tick <= steps; tick++) {
    const at = y(tick * step);
    shape(svg, "line", { class: "grid", x1: left, x2: right, y1: at, y2: at });
    shape(svg, "text", { x: left - 6, y: at, dy: 4, "text-anchor": "end" }, format(tick * step));
  }
  return { svg, left, right, bottom, y };
}

function plotOverTime(id, most, format, layers) {
  const { svg, left, right, bottom, y } = axes(id, most, format);
  const [start, span] = [times[0], times.at(-1) - times[0]];
  const x = (at) => (left + (span ? (at - start) / span : 0) * (right - left)).toFixed(1);
  for (const [style, value] of layers) {
    const steps = means.map((mean, index) => `V${y(value(mean))}H${x(times[index + 1])}`).join("");
    shape(svg, "path", { class: style, d: `M${left} ${bottom}${steps}${style === "edge" ? "" : `V${bottom}z`}` });
  }
  const ticks = span ? (right > 500 ? 4 : 2) : 0;
  for (let tick = 0; tick <= ticks; tick++) {
    const at = start + (span * tick) / (ticks || 1);
    const anchor = tick === 0 ? "start" : tick === ticks ? "end" : "middle";
    const text = span > 43200 ? stamp(at).slice(5, 16) : stamp(at).slice(11);
    shape(svg, "text", { x: x(at), y: bottom + 16, "text-anchor": anchor }, text);
  }
  const cursor = shape(svg, "line", { class: "cursor", y1: 4, y2: bottom });
  return (at) => cursor.setAttribute("transform", `translate(${x(at)})`);
}

function plotRacks() {
  const most = racks.reduce((share, rack) => Math.max(share, rack.stranded), 0.01);
  const { svg, left, right, bottom, y } = axes("fragmentation", most, percent);
  const width = (right - left) / racks.length;
  const longest = racks.reduce((length, rack) => Math.max(length, Math.min(rack.name.length, 12)), 1);
  const every = Math.ceil((longest * 7 + 16) / width);
  racks.forEach(({ name, stranded }, index) => {
    const [x, top] = [left + (index + 0.5) * width, y(stranded)];
    const thick = width < 4 ? width : Math.min(width * 0.8, 60);
    const bar = shape(svg, "rect", { class: "warn", x: x - thick / 2, y: top, width: thick, height: bottom - top });
    shape(bar, "title", {}, `${name}: ${percent(stranded)}`);
    if (index % every === 0 && x + longest * 3.5 < right + 6) {
      shape(svg, "text", { x, y: bottom + 16, "text-anchor": "middle" }, name.slice(-12));
    }
  });
}

function layOut() {
  const style = getComputedStyle(document.documentElement);
  const names = ["card", "ink", "quiet", "idle", "main", "other", "warn"];
  colours = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
  floor = plan(byId("floor").clientWidth);
  floor.pen = Object.assign(sized(map, floor.width, floor.height), { textBaseline: "middle" });
  Object.assign(map.style, { width: `${floor.width}px`, height: `${floor.height}px` });
  // A fixed height, so that the page does not jump as the rack's list changes.
  document.querySelector("aside").style.height = `${Math.max(floor.height, 300)}px`;
  const size = floor.cell - (floor.cell > 14 ? 3 : 1);
  [sprites, counters, painted] = [{}, {}, []];
  byId("legend").replaceChildren();
  for (const state in STATES) {
    sprites[state] = [glyph(state, size, colours.other), glyph(state, size)];
    counters[state] = element("b");
    byId("legend").append(element("li", glyph(state, 16), STATES[state], counters[state]));
  }
  const occupied = (mean) => mean.allocated / (mean.healthy || 1);
  const withStranded = (mean) => (mean.allocated + mean.stranded) / (mean.healthy || 1);
  const down = (mean) => mean.down;
  cursors = [
    plotOverTime("occupancy", 1, percent, [["striped", withStranded], ["pale", occupied], ["edge", occupied]]),
    plotOverTime("down", Math.max(4, ...means.map(down)), (nodes) => nodes.toLocaleString("en"), [["warn", down]]),
  ];
  plotRacks();
  draw();
}

// Input

function choose(index) {
  if (index >= 0 && index < racks.length) chosen = index;
  draw();
}

slider.addEventListener("input", draw);
byId("find").addEventListener("input", () => choose(sought() ? racks.findIndex((_, index) => matches(index, sought())) : -1));
map.addEventListener("click", ({ offsetX, offsetY }) => {
  const column = Math.floor(offsetX / floor.w);
  if (column < floor.columns) choose(Math.floor(offsetY / floor.h) * floor.columns + column);
});
map.addEventListener("keydown", (event) => {
  const move = {
    ArrowLeft: -1, ArrowRight: 1, ArrowUp: -floor.columns, ArrowDown: floor.columns,
    Home: -chosen, End: racks.length - 1 - chosen,
  }[event.key];
  const later = { PageUp: 1, PageDown: -1 }[event.key];
  if ((move === undefined && !later) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  slider.valueAsNumber += later ?? 0;
  choose(chosen + (move ?? 0));
});
byId("incidents").addEventListener("click", ({ target }) => {
  if (!target.dataset.at) return;
  slider.value = frameFrom(Number(target.dataset.at));
  choose(racks.findIndex((rack) => rack.name === target.dataset.rack));
  map.focus({ preventScroll: true });
  byId("racks").scrollIntoView();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", layOut);
addEventListener("resize", layOut);
layOut();
