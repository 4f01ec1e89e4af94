// What the Job, Incident, Node and Trends views share.

const Parts = {
  // As the commands print them, which round an exact half to the even digit.
  gpuHours(hours) {
    const rounded = Number((hours % 1 === 0.25 ? hours - 0.01 : hours).toFixed(1));
    return rounded.toLocaleString("en-US", { minimumFractionDigits: 1 });
  },

  sentence: (text) => text.charAt(0).toUpperCase() + text.slice(1),

  state(state) {
    const tones = {
      good: ["running", "healthy", "passed", "succeeded"],
      warn: [
        "stalled",
        "moving",
        "suspended",
        "suspect",
        "draining",
        "proving",
        "inconclusive",
        "drain",
        "flaky",
      ],
      bad: ["degraded", "failed", "quarantined", "rejected", "fatal"],
    };
    return badge(
      state,
      Object.keys(tones).find((tone) => tones[tone].includes(state)),
    );
  },

  // What keeps an incident open.
  unfinished: ({ over_at: over, kind, recovery }) =>
    over === null &&
    badge(
      kind === "hang" || recovery === "not yet"
        ? "under way"
        : kind === "fault"
          ? "node still out"
          : "nodes still out",
      "warn",
    ),

  // A time that leads to the fleet as it was just after that commit.
  moment: ({ seq, at }, text = fmt.time(at)) =>
    el(
      "a.moment",
      { href: href("", null, { at: seq }), title: `The fleet at ${fmt.time(at)} UTC, commit ${seq}` },
      text,
    ),

  joined: (items, between = ", ") => items.flatMap((item, index) => (index ? [between, item] : [item])),

  // Links for a few nodes or racks, a host list for more, and for very many a count that opens.
  hosts(kind, names, query) {
    if (names.length <= 4) return Parts.joined(names.map((name) => link(kind, name, undefined, query)));
    const list = el("span.name", fmt.hosts(names));
    if (list.textContent.length <= 90) return list;
    return el("details", el("summary", fmt.counted(names.length, kind)), list);
  },

  commands: (commands) =>
    commands.length > 0 &&
    card(
      "Commands",
      el(
        "div.commands",
        commands.map(({ why, line }) => el("div", el("span.quiet", why), command(line))),
      ),
    ),

  // The commands print what can be typed between backticks.
  withCode: (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", part) : part)),

  standing: ({ summary, would_change: changes }, title) =>
    card(
      title,
      el("p.lead", summary),
      changes.length > 0 && [
        el("h3", "What would change it"),
        el(
          "ul.points",
          changes.map((change) => el("li", Parts.withCode(change))),
        ),
      ],
    ),

  leftOut: (count, text) => count > 0 && el("p.quiet", `${fmt.number(count)} ${text}`),

  // The classes of goodput, each with its share and what `amount` says of it.
  classes(classes, amount) {
    const row = (each) =>
      el(
        "li",
        { class: each.share ? null : "quiet", "data-class": each.name },
        el("div", el("span", each.name), " ", el("span.quiet", each.meaning)),
        Plot.bar(["track", 0, 1], [each.name === "productive" ? "main" : "warn", 0, each.share]),
        el("span.n.quiet", amount(each)),
        el("span.n", fmt.share(each.share)),
      );
    return el("ul.classes", classes.map(row));
  },

  // Of one job or node, the latest first.
  incidents(name, rows, what) {
    const columns = [
      { title: "Incident", cell: (row) => el("span.id", link("incident", row.id)) },
      { title: "Began", cell: (row) => el("span.moment", fmt.time(row.began_at)) },
      { title: "What", wide: true, cell: (row) => row.headline },
      { title: "Outcome", wide: true, cell: (row) => el("span.quiet", what(row)) },
      { title: "GPU-hours lost", number: true, cell: (row) => Parts.gpuHours(row.lost_gpu_hours) },
    ];
    const note = rows.length > 0 && el("span.quiet", "The loss is that of all the jobs that each one hit.");
    const list = table(name, columns, [...rows].reverse(), { key: (row) => row.id, most: 10 });
    return card(["Incidents", note], rows.length ? list : el("p.empty", "None."));
  },
};
