// The rack map. Each rack is a link, which is drawn again only when it changes.

// The more racks, the smaller each: up to how many racks, the least width in px, and a label's letters a node.
const TILE_SIZES = [[6, 236, 5.2], [16, 196, 4.5], [42, 136, 3.6], [80, 100, 0], [160, 70, 0], [600, 56, 0], [Infinity, 40, 0]];
const map = { tiles: new Map(), fleet: null, names: [], entry: null, lit: [] };

function rackMap({ fleet, query }) {
  const names = [...fleet.racks.keys()];
  if (names.length !== map.names.length || map.names.some((name) => !fleet.racks.has(name))) {
    map.names = names.sort(byName);
    for (const name of map.tiles.keys()) if (!fleet.racks.has(name)) map.tiles.delete(name);
  }
  map.fleet = fleet;
  if (!names.length) return el("p.empty", "There are no racks yet at this moment. They appear when the backend reports its nodes.");
  const [, width, letters] = TILE_SIZES.find(([most]) => names.length <= most);
  const pools = [...grouped(map.names, (name) => fleet.layouts.get(name).pool)].sort(([a], [b]) => byName(a, b));
  if (!fleet.racks.has(map.entry)) map.entry = pools[0][1][0];
  const floor = ([pool, racks]) => {
    const across = nodesAcross(racks.reduce((most, name) => Math.max(most, fleet.racks.get(name).cells.length), 8));
    const tiles = racks.map((name) => rackTile(fleet, name, across, (letters * 6) / across, query));
    return [
      pools.length > 1 && el("h3.name", { key: pool }, fmt.plain(pool), el("span.quiet", ` · ${fmt.counted(racks.length, "rack")}`)),
      el("div.floor", { key: pool, class: width < 50 ? "small vast" : width < 100 ? "small" : null, style: { "--tile": `${width}px` } }, tiles),
    ];
  };
  const handlers = { onkeydown: onMapKey, onfocusin: onMapFocus, onpointermove: onMapPointer, onpointerleave: () => pointAt() };
  const label = "Rack map. Arrow keys choose a rack, and Enter opens it.";
  return el("div", { id: "map", key: "map", role: "group", "aria-label": label, ...handlers }, pools.map(floor), mapTip);
}

function rackTile(fleet, name, across, letters, query) {
  if (!map.tiles.has(name)) map.tiles.set(name, el("a.tile", { keep: true, "data-rack": name }));
  const [tile, rack] = [map.tiles.get(name), fleet.racks.get(name)];
  const from = [rack, fleet.layouts.get(name), across, letters];
  if (from.some((each, index) => each !== tile.from?.[index])) {
    const counts = [...cellCounts(rack.cells)].filter(([, count]) => count);
    const words = counts.map(([cell, count]) => `${count} ${cell === "J" ? "in jobs" : CELLS.get(cell).name}`);
    tile.from = from;
    tile.className = `tile ${rack.note === "incident" ? "bad" : rack.note ? "warn" : ""}`;
    tile.setAttribute("aria-label", `Rack ${fmt.plain(name)}: ${[rack.note, ...words].filter(Boolean).join(", ")}`);
    const title = el("div", el("b", el("bdi", fmt.plain(name))), rack.note && el("em", rack.note));
    patch(tile, title, rackPicture(fleet, name, across, letters));
  }
  if (tile.at !== (query.at ?? "")) Object.assign(tile, { at: query.at ?? "", href: href("rack", name, query) });
  // The map is one stop for Tab.
  const stop = name === map.entry ? "0" : "-1";
  if (tile.getAttribute("tabindex") !== stop) tile.setAttribute("tabindex", stop);
  return tile;
}

function onMapFocus({ target }) {
  map.tiles.get(map.entry)?.setAttribute("tabindex", -1);
  target.setAttribute("tabindex", 0);
  map.entry = target.dataset.rack;
}

function onMapKey(event) {
  const tiles = [...event.currentTarget.querySelectorAll(".tile")];
  const [here, index] = [event.target, tiles.indexOf(event.target)];
  const inColumn = (tile) => tile.offsetLeft === here.offsetLeft;
  const find = {
    ArrowLeft: () => tiles[index - 1],
    ArrowRight: () => tiles[index + 1],
    ArrowUp: () => tiles.slice(0, index).findLast(inColumn) ?? tiles[0],
    ArrowDown: () => tiles.slice(index + 1).find(inColumn) ?? tiles.at(-1),
    Home: () => tiles[0],
    End: () => tiles.at(-1),
  }[event.key];
  if (!find || event.altKey || event.metaKey) return;
  event.preventDefault();
  find()?.focus();
}

const mapTip = el("div.tip", { keep: true, hidden: "", "aria-hidden": true });

function onMapPointer({ target, clientX: x, clientY: y, pointerType }) {
  const tile = target.closest(".tile");
  if (!tile || pointerType === "touch") return pointAt();
  const [box, across, name] = [tile.lastChild.getBoundingClientRect(), tile.from[2], tile.dataset.rack];
  if (!map.fleet.racks.has(name)) return pointAt();
  const [column, row] = [x - box.left, y - box.top].map((offset) => Math.floor((offset / box.width) * across));
  const node = column >= 0 && column < across && nodesIn(map.fleet, name)[row * across + column];
  pointAt(node ? nodeInWords(map.fleet, node) : tile.getAttribute("aria-label"), node?.jobs?.[0]);
  mapTip.style.left = `${Math.max(Math.min(x + 12, innerWidth - mapTip.offsetWidth - 24), 0)}px`;
  mapTip.style.top = `${y + 18}px`;
}

function pointAt(words = "", job = null) {
  Object.assign(mapTip, { textContent: words, hidden: !words });
  lightJob(job);
}

// Outlines a job in every rack that it has.
function lightJob(job) {
  for (const path of map.lit) path.classList.remove("lit");
  map.lit = job ? document.querySelectorAll(`#map [data-job="${CSS.escape(job)}"]`) : [];
  for (const path of map.lit) path.classList.add("lit");
}

addEventListener("hashchange", () => pointAt());
