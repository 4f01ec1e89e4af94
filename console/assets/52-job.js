// The Job view: #/job/ID, or a job's name.

(() => {
  const NODE_LANES = 36; // a job that has had more nodes gets a lane for each rack
  const RACK_LANES = 12; // and with more racks, those with the same past share one
  const STYLES = { running: "main", queued: "idle", starting: "pale", degraded: "bad" };
  const styleOf = (state) => STYLES[state] ?? "warn";
  const sizeOf = (stint) => stint.places.reduce((sum, place) => sum + place.nodes.length, 0);

  function where(stint) {
    const { places } = stint;
    if (!places.length) return "on no nodes";
    if (places.length === 1) return `on ${places[0].hosts}`;
    const racks =
      places.length > 4
        ? fmt.counted(places.length, "rack")
        : fmt.hosts(places.map(({ rack }) => rack).sort(byName));
    return `on ${fmt.counted(sizeOf(stint), "node")} in ${racks}`;
  }

  // Each stint, with the nodes that it left and got.
  function withChanges(stints) {
    return stints.map((stint, index) => {
      const old = new Map((stints[index - 1]?.places ?? []).map((place) => [place.rack, place]));
      const [left, got, changed] = [[], [], new Set()];
      for (const { rack, nodes, hosts } of stint.places) {
        const was = old.get(rack);
        old.delete(rack);
        if (was?.hosts === hosts) continue;
        if (was) changed.add(rack);
        left.push(...(was?.nodes ?? []).filter((node) => !nodes.includes(node)));
        got.push(...nodes.filter((node) => !was?.nodes.includes(node)));
      }
      for (const place of old.values()) left.push(...place.nodes);
      return { ...stint, left, got, changed };
    });
  }

  function together(lanes) {
    const alike = [...grouped(lanes, (lane) => JSON.stringify(lane.pieces)).values()].sort(
      (a, b) => b.length - a.length,
    );
    return alike.map((own) =>
      own.length > 1 ? { ...own[0], name: fmt.counted(own.length, "rack") } : own[0],
    );
  }

  function latestPlaces({ places, until, seq }) {
    const columns = [
      {
        title: "Rack",
        cell: ({ rack }) => el("span.moment", link("rack", rack, undefined, { at: until && seq })),
      },
      { title: "Count", number: true, cell: ({ nodes }) => nodes.length },
      { title: "Nodes", wide: true, cell: ({ nodes }) => Parts.hosts("node", nodes) },
    ];
    const list = table("places", columns, places, { key: ({ rack }) => rack, most: 16 });
    return el("details", el("summary", until === null ? "Its nodes now" : "Its last nodes"), list);
  }

  function placesPlot(job, stints, from, to) {
    const byNode = new Set(stints.flatMap((stint) => stint.got)).size <= NODE_LANES;
    const most = stints.reduce(
      (most, { places }) => Math.max(most, ...places.map((each) => each.nodes.length)),
      1,
    );
    const lasting = stints.filter((stint) => stint.until !== stint.since);
    const lanes = new Map();
    for (const stint of stints) {
      const span = { from: stint.since, to: stint.until ?? to };
      for (const { rack, nodes } of stint.places) {
        for (const name of byNode ? nodes : [rack]) {
          if (!lanes.has(name)) lanes.set(name, { name: fmt.plain(name), pieces: [], marks: [] });
          const [{ pieces, marks }, fill] = [lanes.get(name), byNode ? 1 : nodes.length / most];
          if (pieces.at(-1)?.to === span.from && pieces.at(-1).fill === fill) pieces.at(-1).to = span.to;
          else pieces.push({ ...span, style: "other", fill });
          if (!byNode && stint.changed.has(rack))
            marks.push({ from: span.from, to: span.from, style: "ink" });
        }
      }
    }
    const states = [
      ...grouped(
        lasting.map((stint) => stint.state),
        styleOf,
      ),
    ];
    const all = [...lanes.values()]
      .sort((a, b) => byName(a.name, b.name))
      .map(({ name, pieces, marks }) => ({ name, pieces: [...pieces, ...marks] }));
    const plot = Plot.lanes({
      id: "places",
      label: "The job's state and nodes through time",
      from,
      to,
      band: {
        name: "state",
        pieces: lasting.map(({ since, until, state }) => ({
          from: since,
          to: until ?? to,
          style: styleOf(state),
        })),
      },
      lanes: byNode || all.length <= RACK_LANES ? all : together(all),
      events: job.incidents.map((each) => each.began_at).filter((at) => at >= from),
      stops: stints.map((stint) => stint.since),
      read(index) {
        const stint = stints[index];
        const length = fmt.duration((stint.until ?? to) - stint.since);
        return `${fmt.time(stint.since)} · ${stint.state} for ${length} ${where(stint)}`;
      },
    });
    const keys = [
      states.map(([style, names]) => Plot.key(style, [...new Set(names)].join(" or "))),
      lanes.size > 0 && Plot.key("other", byNode ? "has the node" : "has nodes in the rack"),
      !byNode && stints.some((stint) => stint.changed.size) && Plot.key("ink thin", "they changed"),
      job.incidents.length > 0 && el("span.plot-key", el("span.plot-event", "▼"), "incident"),
    ];
    return card(
      ["Racks and nodes", el("div.plot-keys", keys)],
      plot,
      latestPlaces(stints.findLast((stint) => stint.places.length)),
    );
  }

  function changes(job, stints, to) {
    const change = ({ seq, left, got, places }) => [
      left.length > 0 && el("div", el("span.quiet", "left "), Parts.hosts("node", left)),
      got.length > 0 && el("div", el("span.quiet", "got "), Parts.hosts("node", got)),
      got.length > 4 &&
        el(
          "div",
          el("span.quiet", "now in "),
          Parts.hosts("rack", places.map(({ rack }) => rack).sort(byName), { at: seq }),
        ),
    ];
    const columns = [
      { title: "From", cell: ({ seq, since }) => Parts.moment({ seq, at: since }) },
      { title: "State", cell: (stint) => Parts.state(stint.state) },
      { title: "For", number: true, cell: (stint) => fmt.duration((stint.until ?? to) - stint.since) },
      { title: "Nodes", number: true, cell: (stint) => fmt.number(sizeOf(stint)) },
      { title: "Change", wide: true, cell: change },
    ];
    return card(
      "Changes of state and nodes",
      table("stints", columns, [...stints].reverse(), {
        key: (stint) => `${stint.seq} ${stint.state}`,
        most: 8,
      }),
      Parts.leftOut(job.stints.more, "earlier ones are left out, here and in the plot."),
    );
  }

  function stepsPlot({ steps, checkpoints, unseen }, to) {
    if (!steps.length)
      return card("Steps", el("p.empty", unseen ? Parts.sentence(unseen) : "No step has been seen."));
    const points = [
      ...steps.map(([at, step]) => ({ at, step, what: "step" })),
      ...checkpoints.map(([at, step]) => ({ at, step, what: "checkpoint of step" })),
    ].sort((a, b) => a.at - b.at);
    const values = points.map((point) => point.step);
    const plot = Plot.valued({
      id: "steps",
      label: "The job's step through time",
      from: points[0].at,
      to: Math.max(to, points.at(-1).at),
      low: Math.min(...values),
      high: Math.max(...values),
      least: 1,
      format: fmt.number,
      height: 180,
      stops: points.map((point) => point.at),
      read: (index) =>
        `${fmt.time(points[index].at)} · ${points[index].what} ${fmt.number(points[index].step)}`,
      draw: (x, y) => [
        svg("path.paint.edge", { d: `M${steps.map(([at, step]) => `${x(at)} ${y(step)}`).join("L")}h0` }),
      ],
      marks: (x, y) =>
        checkpoints.map(([at, step]) => Plot.mark(x(at), y(step), "good", "M0 -4l4 4-4 4-4-4z")),
    });
    const keys = [
      Plot.key("main flat", "step"),
      el("span.plot-key", el("span.plot-saved", "◆"), "checkpoint"),
    ];
    return card(["Steps", el("div.plot-keys", keys)], plot, unseen && el("p.quiet", Parts.sentence(unseen)));
  }

  function history({ history: { rows, more } }) {
    const what = ({ text, alternatives }) => [
      text,
      alternatives.length > 0 &&
        el(
          "details",
          el("summary", "What else was considered"),
          el(
            "ul.points",
            alternatives.map((each) => el("li", each)),
          ),
        ),
    ];
    const columns = [
      { title: "Time", cell: (row) => Parts.moment(row) },
      { title: "What happened", wide: true, cell: what },
    ];
    return card(
      "History",
      table("history", columns, [...rows].reverse(), { key: (row) => `${row.seq} ${row.type}`, most: 12 }),
      Parts.leftOut(more, "earlier ones are left out."),
    );
  }

  function headline(job, last, to) {
    const started = job.started_at !== null;
    const saved = job.checkpoints.at(-1);
    const waited = fmt.duration((job.started_at ?? to) - job.submitted_at);
    return figures([
      [started || job.ended_at ? "Waited" : "Waiting for", waited, `from ${fmt.time(job.submitted_at)}`],
      started && [
        job.ended_at ? "Start to end" : "Since its start",
        fmt.duration(to - job.started_at),
        `from ${fmt.time(job.started_at)}`,
      ],
      last && [
        job.ended_at || last.until ? "Last nodes" : "Nodes",
        fmt.number(sizeOf(last)),
        ["in ", racksOf(last)],
      ],
      job.goodput !== null && [
        "Goodput",
        fmt.share(job.goodput),
        job.measured ? "from its steps" : "assumed: no step was seen",
      ],
      job.steps.length > 0 && [
        "Step",
        fmt.number(job.steps.at(-1)[1]),
        saved ? `last checkpoint at ${fmt.number(saved[1])}` : "no checkpoint seen",
      ],
      started && ["Incidents", fmt.number(job.incidents.length)],
    ]);
  }

  function racksOf({ places, until, seq }) {
    if (places.length > 4) return fmt.counted(places.length, "rack");
    return Parts.hosts("rack", places.map(({ rack }) => rack).sort(byName), until ? { at: seq } : {});
  }

  // The latest job of that name, as the commands take it.
  async function find(id) {
    const job = await get("job", id);
    if (job) return job;
    const named = (await get("names"))?.jobs.find(([, name]) => name === id);
    return named ? get("job", named[0]) : null;
  }

  view("job", async ({ id }) => {
    const job = id && (await find(id));
    if (!job) return missing("job", id);
    const stints = withChanges(job.stints.rows);
    // Between its exit and its end a job counts as moving, which it is not.
    if (job.ended_at !== null && stints.at(-1)?.state === "moving" && job.ended_at - stints.at(-1).since < 1)
      stints.pop();
    const to = job.ended_at ?? Math.max(present.now.at, stints.at(-1)?.since ?? 0);
    const about = [
      job.size,
      job.user,
      job.account,
      job.pool && `pool ${job.pool}`,
      job.id !== job.name && `id ${fmt.plain(job.id)}`,
    ];
    const fate = (row) => row.fates[row.jobs.findIndex((each) => each.id === job.id)];
    const { rows: namesakes, more } = job.namesakes;
    const body = [
      heading(
        `Job ${job.name}`,
        Parts.state(job.state),
        el("span.quiet.name", about.filter(Boolean).join(" · ")),
      ),
      headline(
        job,
        stints.findLast((stint) => stint.places.length),
        to,
      ),
      el(
        "div.columns",
        { key: "standing" },
        Parts.standing(job, job.state === "queued" ? "Why it waits" : "How it stands"),
        Parts.commands(job.commands),
      ),
      stints.some((stint) => stint.places.length) && placesPlot(job, stints, stints[0].since, to),
      job.classes.length > 0 &&
        el(
          "div.columns",
          { key: "progress" },
          stepsPlot(job, to),
          card(
            ["Where its time went", !job.measured && el("span.quiet", "Assumed, since no step was seen.")],
            Parts.classes(job.classes, (each) => fmt.duration(each.seconds)),
          ),
        ),
      job.incidents.length > 0 && Parts.incidents("job-incidents", job.incidents, fate),
      el("div.columns.apart", { key: "past" }, stints.length > 1 && changes(job, stints, to), history(job)),
      namesakes.length > 0 &&
        card(
          "Other jobs of this name",
          el("p", Parts.joined(namesakes.map((each) => link("job", each.id, fmt.plain(each.id))))),
          Parts.leftOut(more, "earlier ones are left out."),
        ),
    ];
    return { title: `Job ${job.name}`, body };
  });
})();
