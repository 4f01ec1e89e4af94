// The list of incidents: #/incidents.

view("incidents", async () => {
  const { rows, lost_gpu_hours: lost, down_gpu_hours: down, method } = await get("incidents");
  if (!rows.length) {
    return {
      title: "Incidents",
      body: [heading("Incidents"), card(null, el("p.empty", "No node has failed, and no job has hung."))],
    };
  }
  const worst = rows[0].lost_gpu_hours;
  const open = rows.filter((row) => row.over_at === null).length;
  const hit = new Set(rows.flatMap((row) => row.jobs.map((job) => job.id)));
  const what = (row) => [
    el("a.name.plain", { href: href("incident", row.id), tabindex: -1 }, row.headline),
    row.over_at === null && [" ", Parts.unfinished(row)],
    el("div.quiet.brief", { title: row.reason }, row.reason),
  ];
  // Each job with its own fate, which Python words as "NAME (what became of it)".
  const jobs = (row) => [
    row.jobs.slice(0, 3).map((job, index) => {
      const fate = row.fates[index] ?? "";
      return el(
        "div",
        link("job", job.id, job.name),
        el("span.quiet", fate.slice(fate.indexOf(" (", job.name.length))),
      );
    }),
    row.jobs.length > 3 && link("incident", row.id, `and ${fmt.number(row.jobs.length - 3)} more`),
  ];
  const cost = (row) =>
    el(
      "span.cost",
      Plot.bar(["warn", 0, row.lost_gpu_hours / (worst || 1)]),
      el("b", Parts.gpuHours(row.lost_gpu_hours)),
    );
  const columns = [
    { title: "Incident", cell: (row) => el("span.id", link("incident", row.id)), value: (row) => row.id },
    {
      title: "Began",
      cell: (row) => el("span.moment", fmt.time(row.began_at)),
      value: (row) => row.began_at,
    },
    { title: "What", wide: true, cell: what, value: (row) => row.headline },
    { title: "Jobs hit", wide: true, cell: jobs, value: (row) => row.jobs.length },
    {
      title: "Longest down",
      number: true,
      value: (row) => row.longest_down_seconds,
      cell: (row) => row.longest_down_seconds > 0 && fmt.duration(row.longest_down_seconds),
    },
    {
      title: "GPU-hours out",
      number: true,
      cell: (row) => Parts.gpuHours(row.down_gpu_hours),
      value: (row) => row.down_gpu_hours,
    },
    { title: "GPU-hours lost", number: true, cell: cost, value: (row) => row.lost_gpu_hours },
  ];
  const body = [
    heading("Incidents", el("span.quiet", `since ${fmt.time(present.now.first_at)} UTC`)),
    figures([
      ["Incidents", fmt.number(rows.length), open ? `${fmt.number(open)} not over` : "all are over"],
      ["GPU-hours lost", Parts.gpuHours(lost), "by the jobs that were hit"],
      ["GPU-hours out", Parts.gpuHours(down), "of nodes out of service"],
      [
        "Jobs hit",
        fmt.number(hit.size),
        `in ${fmt.counted(rows.filter((row) => row.jobs.length).length, "incident")}`,
      ],
    ]),
    card(
      null,
      table("incidents", columns, rows, { sort: "GPU-hours lost", descending: true, key: (row) => row.id }),
    ),
    card(
      null,
      el("details", el("summary", "How the loss is counted"), el("p.prose", Parts.withCode(method))),
    ),
  ];
  return { title: "Incidents", body };
});
