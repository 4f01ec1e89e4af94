// The Trends view: #/trends. It is of the whole log.

(() => {
  const percent = (share) => `${+(share * 100).toPrecision(3)}%`;
  const note = (text) => el("p.quiet", text);
  const keys = (...each) =>
    el(
      "div.plot-keys",
      each.map(([style, text]) => Plot.key(style, text)),
    );
  const mean = (value) =>
    value >= 100 || value % 1 === 0 ? fmt.number(value) : value.toFixed(value < 1 ? 2 : 1);

  function overTime({ times }, id, label, say, model) {
    if (times.length < 2) return el("p.empty", "No time has passed yet.");
    const read = (at) =>
      `${fmt.time(times[at])}, for ${fmt.duration(times[at + 1] - times[at])} · ${say(at)}`;
    return Plot.areas({ id, label, times, read, ...model });
  }

  function occupancy(series) {
    const share = (nodes) => nodes.map((count, at) => count / (series.healthy[at] || 1));
    const [allocated, stranded] = [share(series.allocated), share(series.stranded)];
    const both = allocated.map((part, at) => part + stranded[at]);
    const say = (at) => `${fmt.share(allocated[at])} allocated, ${fmt.share(stranded[at])} stranded`;
    const layers = [
      ["warn", both],
      ["pale", allocated],
      ["edge", allocated],
    ];
    return card(
      ["Occupancy", keys(["pale", "allocated"], ["warn", "stranded by fragmentation"])],
      overTime(series, "occupancy", "Share of healthy nodes through time", say, {
        layers,
        high: Math.max(1, ...both),
        format: percent,
      }),
      note("As a share of healthy nodes. Each value is a mean."),
    );
  }

  function counts(series, id, title, style, noun, text) {
    const values = series[id];
    const model = {
      layers: [
        [style, values],
        [`edge ${style}`, values],
      ],
      high: Math.max(4, ...values),
      least: 1,
      format: fmt.number,
    };
    return card(
      title,
      overTime(series, id, `${title} through time`, (at) => `${noun}: ${mean(values[at])}`, model),
      note(text),
    );
  }

  function fragmentation(racks) {
    const text =
      "The share of each rack's healthy time that was idle while a job waited that the pool had enough idle nodes for.";
    if (!racks.length)
      return card(
        "Fragmentation by rack",
        el("p.empty", "No rack had nodes stranded by fragmentation."),
        note(text),
      );
    const bar = (row) => Plot.bar(["warn", 0, row.share / (racks[0].share || 1)]);
    const columns = [
      { title: "Rack", cell: (row) => el("span.moment", link("rack", row.rack)) },
      { title: "", wide: true, cell: bar },
      { title: "Share", number: true, cell: (row) => percent(row.share) },
      { title: "GPU-hours", number: true, cell: (row) => Parts.gpuHours(row.gpu_hours) },
    ];
    const list = table("stranded", columns, racks, { key: (row) => row.rack, most: 10 });
    return card("Fragmentation by rack", list, note(text));
  }

  function time({ measured, unmeasured }) {
    const part = (title, text, classes) =>
      classes.length > 0 &&
      card(
        [title, el("span.quiet", text)],
        Parts.classes(classes, (each) => fmt.number(each.gpu_hours)),
      );
    return [
      part("Where the time of watched jobs went", "GPU-hours, from each job's first start", measured),
      part(
        "Where the time of unwatched jobs went",
        "GPU-hours. Running is assumed to be productive.",
        unmeasured,
      ),
    ];
  }

  function spreadColumns(rows, spreadOf) {
    const most = Math.max(...rows.map((row) => spreadOf(row).p95));
    const bars = ({ median, p95 }) => Plot.bar(["pale", 0, p95 / most], ["main", 0, median / most]);
    return [
      { title: "Median", number: true, cell: (row) => fmt.duration(spreadOf(row).median) },
      { title: "95%", number: true, cell: (row) => fmt.duration(spreadOf(row).p95) },
      { title: "", wide: true, cell: (row) => bars(spreadOf(row)) },
    ];
  }

  const count = (title, of) => ({ title, number: true, cell: (row) => fmt.number(of(row)) });
  const slice = { title: "Slice", cell: (row) => el("span.moment", fmt.counted(row.slice, "node")) };
  const spreadKeys = () => keys(["main", "median"], ["pale", "95%"]);

  function tabled(title, legend, name, columns, { rows, more }, text, none) {
    if (!rows.length) return card(title, el("p.empty", none));
    return card(
      [title, legend],
      table(name, columns, rows),
      note(text),
      Parts.leftOut(more, "rarer sizes are left out."),
    );
  }

  function waits(some) {
    const columns = [
      slice,
      ...spreadColumns(some.rows, (row) => row.waits),
      count("Jobs", (row) => row.waits.count),
      count("Waiting", (row) => row.waits.unfinished),
    ];
    const text = "From submission to first placement. A job that still waits counts as far as it has got.";
    return tabled(
      "Queue delay by slice size",
      spreadKeys(),
      "waits",
      columns,
      some,
      text,
      "No job was queued.",
    );
  }

  function placement(some) {
    const asked = ({ racks }) => racks[0] + racks[1] + racks[2];
    const bars = (row) =>
      Plot.bar(["main", 0, row.racks[0] / asked(row)], ["warn", row.racks[0] / asked(row), 1]);
    const columns = [
      slice,
      count("Asked", asked),
      { title: "", wide: true, cell: bars },
      ...["1 rack", "2 racks", "More"].map((title, at) => count(title, (row) => row.racks[at])),
    ];
    const text = "Each slice asks for one rack. This is the most racks that it was seen to run in.";
    const legend = keys(["main", "one rack"], ["warn", "split"]);
    return tabled(
      "Requested against actual placement",
      legend,
      "slices",
      columns,
      some,
      text,
      "No job with slices of several nodes ran.",
    );
  }

  function runs(rows) {
    const columns = [
      { title: "Placement", cell: (row) => el("span.moment", row.label) },
      ...spreadColumns(rows, (row) => row.times),
      count("Jobs", (row) => row.jobs),
      { title: "Stretch", number: true, cell: (row) => row.stretch?.toFixed(2) ?? "unknown" },
    ];
    const text = [
      "Finished jobs, from first start to end. The rows hold different jobs, so a gap need not come from placement. ",
      "Stretch is the median of run time over the job's stated duration.",
      rows.some((row) => row.jobs > row.times.count) &&
        " The times are of a sample, taken evenly through the log.",
    ];
    return tabled(
      "Run time by placement quality",
      spreadKeys(),
      "runs",
      columns,
      { rows },
      text,
      "No job finished.",
    );
  }

  function riskiest({ rows, more }) {
    if (!rows.length) return card("Riskiest nodes", el("p.empty", "No node had a fault or a test."));
    const columns = [
      { title: "Node", cell: (row) => el("span.moment", link("node", row.node)), value: (row) => row.node },
      { title: "State", cell: (row) => Parts.state(row.state), value: (row) => row.state },
      { title: "Risk", number: true, cell: (row) => row.risk.toFixed(2), value: (row) => row.risk },
      { title: "Faults", number: true, cell: (row) => row.faults },
      {
        title: "Out for",
        number: true,
        cell: (row) => fmt.duration(row.out_seconds),
        value: (row) => row.out_seconds,
      },
      { title: "Last test", cell: (row) => el("span.moment", row.last_test) },
      { title: "Last fault", wide: true, cell: (row) => row.last_fault },
    ];
    return card(
      ["Riskiest nodes", el("span.quiet", "Each fault adds 1 to the risk, which fades with time.")],
      table("riskiest", columns, rows, { sort: "Risk", descending: true, key: (row) => row.node, most: 10 }),
      Parts.leftOut(more, "of less risk are left out."),
    );
  }

  async function draw() {
    const trends = await get("trends");
    const { series } = trends;
    const { first_at: from, at: to } = present.now;
    const body = [
      heading("Trends", el("span.quiet", `${fmt.duration(to - from)}, from ${fmt.time(from)} UTC`)),
      trends.warnings.map((text) => el("p.notice", text)),
      figures(trends.figures.map(({ label, value, detail }) => [label, value, detail])),
      el(
        "div.columns.pairs",
        occupancy(series),
        counts(series, "waiting", "Jobs waiting", "pale", "jobs waiting", "Each value is a mean."),
        counts(
          series,
          "down",
          "Capacity lost to down nodes",
          "blush",
          "failed nodes",
          "Each value is a mean. Planned maintenance does not count.",
        ),
        fragmentation(trends.stranded),
        time(trends),
        waits(trends.waits),
        placement(trends.slices),
        runs(trends.runs),
      ),
      riskiest(trends.riskiest),
    ];
    return { title: "Trends", body };
  }

  view("trends", draw, { every: 3000 });
})();
