// The Incident view: #/incident/ID.

(() => {
  const FEW_RACKS = 4;
  const REPAIRS = {
    swap: "Swap",
    move: "Slice move",
    shrink: "Shrink",
    grow: "Growth",
    requeue: "Requeue",
    restart: "Restart",
    placement: "New placement",
  };

  // With its date, if that is not the one on which the incident began.
  function timeIn({ began_at: began }, at) {
    return fmt.time(at).startsWith(fmt.time(began).slice(0, 10)) ? fmt.clock(at) : fmt.time(at);
  }

  // What the nodes of the fault are called in the drawing of one moment, and which took their place.
  function marksOf({ summary, failed, replacements }, phase, fleet, rack) {
    const { nodes = [] } = fleet.layouts.get(rack) ?? {};
    const fresh = phase === "after" ? nodes.filter((node) => replacements.includes(node)) : [];
    const marks = new Map(fresh.map((node) => [node, [fresh.length > 1 ? "new" : "replacement", "good"]]));
    nodes.forEach((node, index) => {
      if (!failed.includes(node) || marks.has(node)) return;
      const { out, name } = CELLS.get(fleet.racks.get(rack).cells[index]);
      if (out) marks.set(node, [name, name === "failed" ? "bad" : "warn"]);
      else if (summary.kind === "hang" && phase === "at") marks.set(node, ["hung", "bad"]);
      else marks.set(node, ["affected"]);
    });
    return marks;
  }

  function panel(incident, racks, phase, fleet) {
    const { moments, summary, jobs, repairs } = incident;
    const mark = moments[phase];
    const titles = {
      before: "Just before",
      at: summary.kind === "hang" ? "At the hang" : "At the fault",
      after: !moments.settled
        ? present.now.live
          ? "Now"
          : "At the log's end"
        : repairs.length
          ? "After the repair"
          : "After",
    };
    const state = (job) =>
      el(
        "span",
        { key: job.id },
        el("span.state", glyph("J", hueOf(job.id)), link("job", job.id, job.name)),
        " ",
        standing(job),
      );
    const standing = (job) =>
      el("span.quiet", fleet.jobs.get(job.id)?.state ?? (phase === "before" ? "not there" : "ended"));
    const drawing = (rack) =>
      el(
        "div.drawing",
        { key: rack, "data-rack": rack },
        el(
          "div",
          link("rack", rack, `Rack ${fmt.plain(rack)}`, { at: mark.seq }),
          " ",
          el("span.quiet", fleet.racks.get(rack)?.note),
        ),
        drawRack(fleet, rack, {
          marks: marksOf(incident, phase, fleet, rack),
          jobs: jobs.map((job) => job.id),
        }),
      );
    return el(
      "div.phase",
      { "data-phase": phase, style: { "grid-row": `span ${racks.length + 2}` } },
      el(
        "div.phase-head",
        el("h3", titles[phase]),
        Parts.moment(mark, `${phase === "before" ? "" : `${timeIn(summary, mark.at)} · `}commit ${mark.seq}`),
      ),
      el(
        "div.row",
        jobs.slice(0, 4).map(state),
        jobs.length > 4 && el("span.quiet", `and ${jobs.length - 4} more`),
      ),
      racks.map(drawing),
    );
  }

  async function pictures(incident, query) {
    const { racks: all, moments } = incident;
    if (!all.length) return null;
    // The racks of the fault are at the start, and those of the replacements at the end.
    const few = all.length > FEW_RACKS && !query.has("racks");
    const racks = few ? [...all.slice(0, FEW_RACKS / 2), ...all.slice(-FEW_RACKS / 2)] : all;
    const [panels, cells] = [[], new Set()];
    for (const phase of ["before", "at", "after"]) {
      const fleet = await fleetAt(moments[phase].seq);
      panels.push(panel(incident, racks, phase, fleet));
      for (const rack of racks) for (const cell of fleet.racks.get(rack)?.cells ?? "") cells.add(cell);
    }
    const keys = [...CELLS]
      .filter(([cell]) => cells.has(cell))
      .map(([cell, { name }]) => el("li", glyph(cell, "grey"), name));
    const toggle = { type: "button", onclick: () => setQuery({ racks: few ? "all" : null }) };
    return card(
      null,
      el("div.phases", panels),
      el(
        "div.row.phases-foot",
        el("ul.legend", keys),
        all.length > FEW_RACKS &&
          el("button", toggle, few ? `Show all ${all.length} racks` : `Show only ${FEW_RACKS} racks`),
      ),
    );
  }

  function story({ summary, failed, repairs, moments, jobs }) {
    const hurt = new Set(jobs.filter((job) => job.part !== "gave way").map((job) => job.id));
    const repair = (each) =>
      el(
        "div.repair",
        badge(REPAIRS[each.kind], hurt.has(each.job) ? "good" : null),
        " ",
        link("job", each.job),
        each.old.length > 0 && [" left ", Parts.hosts("node", each.old)],
        each.new.length > 0 && [each.old.length ? " for " : " got ", Parts.hosts("node", each.new)],
        " ",
        el("span.quiet", "at "),
        Parts.moment(each, timeIn(summary, each.at)),
      );
    const none = !jobs.length
      ? "None was needed: no job was hit."
      : moments.settled
        ? "Rackward made none."
        : "None yet.";
    const rest = repairs.slice(5);
    return card(
      "What happened",
      facts([
        ["Cause", summary.reason],
        [
          failed.length > 1 ? "Nodes" : "Node",
          failed.length ? Parts.hosts("node", failed) : "None is to blame.",
        ],
        [
          "Repair",
          [
            repairs.length ? repairs.slice(0, 5).map(repair) : none,
            rest.length > 0 &&
              el("details", el("summary", `${fmt.number(rest.length)} more`), rest.map(repair)),
          ],
        ],
      ]),
    );
  }

  function hits({ jobs, loss }) {
    const columns = [
      { title: "Job", cell: (job) => link("job", job.id, job.name) },
      { title: "Part", cell: (job) => el("span.moment", job.part) },
      { title: "Outcome", cell: (job) => job.outcome },
      { title: "Nodes", number: true, cell: (job) => fmt.number(job.nodes) },
      {
        title: "Down for",
        number: true,
        cell: (job) => (job.interrupted ? fmt.duration(job.down_seconds) : "no stop seen"),
      },
      {
        title: "Work redone",
        number: true,
        cell: (job) => (job.redone_seconds === null ? "not known" : fmt.duration(job.redone_seconds)),
      },
      {
        title: "GPU-hours lost",
        number: true,
        cell: (job) => el("span", { title: job.loss }, Parts.gpuHours(job.lost_gpu_hours)),
      },
    ];
    return card(
      "Jobs hit",
      table("hits", columns, jobs, { most: 20 }),
      el("p.quiet", `Lost in all: ${loss}.`),
    );
  }

  function timeline({ timeline: { rows, more }, summary }) {
    const columns = [
      { title: "Time", cell: (row) => Parts.moment(row, timeIn(summary, row.at)) },
      { title: "After", number: true, cell: (row) => el("span.quiet", row.after) },
      { title: "Event", wide: true, cell: (row) => row.text },
    ];
    return card(
      "Timeline",
      table("timeline", columns, rows, { most: 30 }),
      Parts.leftOut(more, "more steps are left out."),
    );
  }

  function faults(rows) {
    const back = (row) =>
      row.returned_at
        ? fmt.time(row.returned_at)
        : badge(row.quarantined ? "quarantined" : "not yet", "warn");
    const columns = [
      { title: "Node", cell: (row) => el("span.moment", link("node", row.node)) },
      { title: "Reason", wide: true, cell: (row) => row.reason },
      { title: "Back", number: true, cell: back },
    ];
    return card("Nodes", table("faults", columns, rows, { most: 6 }));
  }

  function downMeans({ redone_seconds: redone }) {
    return redone === null
      ? "while it was not running, without its start-up"
      : "from its last step to its next, with its start-up";
  }

  // An incident with faults lasts until its nodes are back, and a hang until its job is started again.
  function length({ summary: { over_at: over, began_at: began, recovery_seconds: restart }, faults }) {
    const time = fmt.duration((over ?? present.now.at) - began);
    if (over === null) return ["Open for", time, "since the first sign"];
    if (faults.length) {
      const name = faults.length > 1 ? "Nodes back after" : "Node back after";
      return [name, time, `from the first sign to ${fmt.time(over)}`];
    }
    if (restart === null) return ["Over after", time, "from the first sign to the last event"];
    return ["Restarted after", time, "from the first sign, without the job's start-up"];
  }

  view("incident", async ({ id, query }) => {
    const incident = id && (await get("incident", id));
    if (!incident) return missing("incident", id);
    const { summary, jobs, evidence } = incident;
    const over = summary.over_at !== null;
    const longest = jobs.find((job) => job.down_seconds === summary.longest_down_seconds);
    const body = [
      heading(
        ["switch", "test"].includes(summary.kind) ? Parts.sentence(summary.headline) : summary.headline,
        over ? badge("over", "good") : Parts.unfinished(summary),
        el("span.quiet", `Incident ${summary.id} · began ${fmt.time(summary.began_at)} UTC`),
      ),
      figures([
        [
          "Repair",
          incident.repair || (jobs.length && !incident.moments.settled ? "none yet" : "none"),
          jobs.length ? `${fmt.counted(summary.jobs.length, "job")} hit` : "no job was hit",
        ],
        longest?.interrupted && [
          jobs.length > 1 ? "Longest down" : "Down for",
          fmt.duration(longest.down_seconds),
          `${longest.name} (${longest.outcome}), ${downMeans(longest)}`,
        ],
        ["GPU-hours lost", Parts.gpuHours(summary.lost_gpu_hours), "by the jobs that were hit"],
        incident.faults.length > 0 && [
          "GPU-hours out",
          Parts.gpuHours(summary.down_gpu_hours),
          "of nodes out of service",
        ],
        length(incident),
      ]),
      await pictures(incident, query),
      el("div.columns", { key: "story" }, story(incident), Parts.commands(incident.commands)),
      jobs.length > 0 && hits(incident),
      el(
        "div.columns.apart",
        { key: "record" },
        timeline(incident),
        el(
          "div.stack",
          card(
            "Evidence",
            evidence.length
              ? el(
                  "ul.points",
                  evidence.map((each) => el("li", each)),
                )
              : el("p.empty", "No signal was recorded."),
          ),
          incident.faults.length > 0 && faults(incident.faults),
        ),
      ),
    ];
    return { title: `Incident ${summary.id}: ${summary.headline}`, body };
  });
})();
