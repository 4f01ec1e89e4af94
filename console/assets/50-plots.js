// Plots. They are laid out in shares of their width, so they need no measuring and survive a resize.
// Each says the value at a point, for the mouse, a finger and the arrow keys alike.

const Plot = (() => {
  const WIDE = 1000; // of the drawing, which is stretched to the plot's width
  const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
  const TIME_STEPS = [
    ...[1, 2, 5, 10, 15, 30].flatMap((count) => [count, count * MINUTE]),
    ...[1, 2, 3, 6, 12].map((count) => count * HOUR),
    ...[1, 2, 4, 7, 14, 28, 91, 364].map((count) => count * DAY),
  ].sort((one, other) => one - other);
  const MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");
  const models = new Map(); // by id: what each plot was last drawn from
  const pointed = new Map(); // by id: the value on the x axis that is being read. It outlasts a refresh.

  const share = (part) => `${(100 * part).toFixed(2)}%`;

  // Round times in UTC. Those that are `minor` are left out of a narrow plot.
  function timeTicks(from, to) {
    const step = TIME_STEPS.find((each) => (to - from) / each <= 7) ?? TIME_STEPS.at(-1);
    const ticks = [];
    for (let count = Math.ceil(from / step); count * step <= to; count++) {
      const date = new Date(count * step * 1000);
      const clock = date.toISOString().slice(11, step < MINUTE ? 19 : 16);
      const text = (count * step) % DAY ? clock : `${MONTHS[date.getUTCMonth()]} ${date.getUTCDate()}`;
      ticks.push({ at: count * step, text, minor: count % 2 !== 0 });
    }
    return ticks.length > 3 ? ticks : ticks.map((tick) => ({ ...tick, minor: false }));
  }

  // Multiples of 1, 2 or 5 times a power of ten, which take in `low` and `high`.
  function valueTicks(low, high, least = 0) {
    const rough = Math.max((high - low) / 5, least) || 1;
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = [1, 2, 5, 10].find((each) => each * power >= rough * (1 - 1e-9)) * power;
    const first = Math.floor(low / step + 1e-9);
    const count = Math.max(1, Math.ceil(high / step - 1e-9) - first);
    return Array.from({ length: count + 1 }, (_, index) => +((first + index) * step).toPrecision(12));
  }

  // `stops` are the places on the x axis that can be read, in order. With `spans`, each holds until the next.
  function stopAt({ stops, spans }, value) {
    const before = Math.max(
      0,
      stops.findLastIndex((stop) => stop <= value),
    );
    const nearer = !spans && stops[before + 1] - value < value - stops[before];
    return before + (nearer ? 1 : 0);
  }

  function read(figure) {
    const model = models.get(figure.dataset.plot);
    const value = pointed.get(figure.dataset.plot);
    const index = value === undefined ? model.stops.length - 1 : stopAt(model, value);
    const text = model.read(index);
    const [area, cursor] = [".plot-area", ".plot-cursor"].map((part) => figure.querySelector(part));
    const [from, to] = [model.stops[index], model.spans ? (model.stops[index + 1] ?? model.to) : 0];
    figure.querySelector("figcaption").textContent = text;
    area.setAttribute("aria-valuenow", index);
    area.setAttribute("aria-valuetext", text);
    cursor.setAttribute("x", share(model.along(from)));
    cursor.setAttribute(
      "width",
      model.spans ? share(Math.max(model.along(to) - model.along(from), 0.003)) : 1,
    );
    cursor.setAttribute("visibility", value === undefined ? "hidden" : "visible");
  }

  // `draw(x)` gives the shapes, in a drawing that is WIDE by `height`. `marks(along)` are not stretched.
  function frame(model) {
    const { id, label, from, to, height, rows, ticks, stops, draw, marks = () => [] } = model;
    const along = (value) => Math.min(1, Math.max(0, (value - from) / (to - from || 1)));
    models.set(id, { ...model, along });
    const side = svg("svg", { class: "plot-side", height, "aria-hidden": true });
    const drawing = svg("svg", { height: height + 22, "aria-hidden": true });
    for (const { y, text, line } of rows) {
      side.append(svg("text", { x: "100%", dx: -6, y, dy: 4, "text-anchor": "end" }, text));
      if (line) drawing.append(svg("line", { class: "plot-grid", x1: 0, x2: "100%", y1: y, y2: y }));
    }
    side.setAttribute("width", Math.max(...rows.map(({ text }) => 7 * text.length + 8)));
    for (const { at, text, minor } of ticks) {
      const [part, x] = [along(at), share(along(at))];
      const anchor = part > 0.94 ? "end" : part < 0.02 ? "start" : "middle";
      drawing.append(
        svg("line", { class: "plot-grid", x1: x, x2: x, y1: height, y2: height + 4 }),
        svg(
          "text",
          { class: minor ? "plot-tick minor" : "plot-tick", x, y: height + 17, "text-anchor": anchor },
          text,
        ),
      );
    }
    const box = { viewBox: `0 0 ${WIDE} ${height}`, preserveAspectRatio: "none", width: "100%", height };
    drawing.append(
      svg("svg", box, ...draw((value) => +(WIDE * along(value)).toFixed(2))),
      ...marks((value) => share(along(value))),
      svg("rect", { class: model.spans ? "plot-cursor span" : "plot-cursor", height }),
    );
    const area = el(
      "div",
      {
        class: "plot-area",
        id: `plot-${id}`,
        tabindex: 0,
        role: "slider",
        "aria-label": label,
        "aria-valuemin": 0,
        "aria-valuemax": stops.length - 1,
      },
      drawing,
    );
    const figure = el(
      "figure",
      { class: "plot", key: id, "data-plot": id },
      el("figcaption", {}),
      side,
      area,
    );
    read(figure);
    return figure;
  }

  // A plot with values up its side. `draw` and `marks` also get `y`.
  function valued({ low = 0, high, least, format, height = 150, draw, marks = () => [], ...model }) {
    const values = valueTicks(low, high, least);
    const y = (value) =>
      +(height - ((value - values[0]) / (values.at(-1) - values[0])) * (height - 8)).toFixed(1);
    const rows = values.map((value) => ({ y: y(value), text: format(value), line: true }));
    const ticks = timeTicks(model.from, model.to);
    return frame({ ...model, height, rows, ticks, draw: (x) => draw(x, y), marks: (x) => marks(x, y) });
  }

  // Values that each hold from one of `times` to the next. A layer is [class, values], back to front.
  function areas({ times, layers, ...model }) {
    const draw = (x, y) =>
      layers.map(([style, values]) => {
        const steps = values.map((value, index) => `V${y(value)}H${x(times[index + 1])}`).join("");
        const d = style.startsWith("edge") ? `M0 ${y(values[0])}${steps}` : `M0 ${y(0)}${steps}V${y(0)}z`;
        return svg("path", { class: `paint ${style}`, d });
      });
    return valued({
      ...model,
      from: times[0],
      to: times.at(-1),
      stops: times.slice(0, -1),
      spans: true,
      draw,
    });
  }

  // Rows through time. Each is { name, pieces: [{ from, to, style, fill }] }, `fill` being a share of its height.
  // With many, they are thin and only some are named. `band` is one more on top, and `events` are times to mark.
  function lanes({ lanes: many, band, events, ...model }) {
    const all = many.length ? many : [{ name: "no nodes", pieces: [] }];
    const pitch = Math.max(2, Math.min(18, Math.floor(384 / all.length)));
    const [every, gap, top] = [Math.ceil(13 / pitch), pitch > 9 ? 4 : pitch > 3 ? 1 : 0, 32];
    const rows = all
      .map(({ name }, index) => ({ y: top + (index + 0.5) * pitch - gap / 2, text: tail(name, 14) }))
      .filter((_, index) => index % every === 0);
    rows.push({ y: 17, text: band.name });
    const height = top + all.length * pitch;
    const draw = (x) => {
      // The gravest is drawn last, so that a short trouble is not covered.
      const paths = new Map(
        ["track", "other", "main", "idle", "pale", "warn", "bad", "ink"].map((style) => [style, ""]),
      );
      [band, ...all].forEach(({ pieces }, index) => {
        const [floor, tall] = index ? [top + index * pitch - gap, pitch - gap] : [23, 12];
        for (const { from, to, style, fill = 1 } of [
          { from: model.from, to: model.to, style: "track" },
          ...pieces,
        ]) {
          const wide = Math.max(x(to) - x(from), 1);
          const box = `M${Math.min(x(from), WIDE - wide)} ${floor}v${-Math.max(1, fill * tall)}h${wide}V${floor}z`;
          paths.set(style, paths.get(style) + box);
        }
      });
      return [...paths].map(([style, d]) => svg("path.lane", { class: `paint ${style}`, d }));
    };
    const marks = (x) => events.map((at) => mark(x(at), 5, "bad", "M-5 -4h10l-5 8z"));
    return frame({
      ...model,
      height,
      rows,
      ticks: timeTicks(model.from, model.to),
      spans: true,
      draw,
      marks,
    });
  }

  const mark = (x, y, style, d) =>
    svg("svg", { x, y, class: "plot-mark" }, svg("path", { class: `paint ${style}`, d }));

  // The names of racks and nodes differ at the end.
  const tail = (name, most) => (name.length > most ? `…${name.slice(1 - most)}` : name);

  // A bar in a row of a table. Each part is [class, from, to], in shares of its width.
  function bar(...parts) {
    const boxes = parts.map(([style, from, to]) =>
      svg("rect", {
        class: `paint ${style}`,
        x: share(from || 0),
        width: share(to - from || 0),
        height: "100%",
      }),
    );
    return svg("svg", { class: "plot-bar", "aria-hidden": true }, ...boxes);
  }

  const key = (style, text) => el("span", { class: "plot-key" }, bar([style, 0, 1]), text);

  function point(target, choose) {
    const figure = target.closest?.(".plot-area")?.parentNode;
    if (!figure) return;
    const id = figure.dataset.plot;
    const value = choose(models.get(id), pointed.get(id), figure.querySelector(".plot-area"));
    if (value === undefined) pointed.delete(id);
    else pointed.set(id, value);
    read(figure);
  }

  for (const type of ["pointerdown", "pointermove"]) {
    document.addEventListener(type, ({ target, clientX }) =>
      point(target, ({ from, to }, _, area) => {
        const { left, width } = area.getBoundingClientRect();
        return from + ((clientX - left) / width) * (to - from);
      }),
    );
  }
  // A finger leaves as soon as it lifts, and what it chose must stay.
  document.addEventListener("pointerout", ({ target, relatedTarget, pointerType }) =>
    point(target, (_, value, area) =>
      pointerType !== "mouse" || area.contains(relatedTarget) || area === document.activeElement
        ? value
        : undefined,
    ),
  );
  document.addEventListener("keydown", (event) => {
    const far = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[
      event.key
    ];
    if (!far || event.altKey || event.ctrlKey || event.metaKey) return;
    point(event.target, (model, value) => {
      event.preventDefault();
      const stops = [...new Set(model.stops)]; // of several at one place, the last is read
      const index = value === undefined ? stops.length : stopAt({ ...model, stops }, value);
      return stops[Math.max(0, Math.min(stops.length - 1, index + far))];
    });
  });
  addEventListener("hashchange", () => pointed.clear());

  return { valued, areas, lanes, mark, bar, key };
})();
