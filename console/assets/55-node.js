// The Node view: #/node/NAME.

(() => {
  const OCCASIONS = {
    proving: "to return to service",
    spare: "as a spare",
    asked: "on request",
    rack: "with its rack",
    control: "to check the test",
  };
  const epoch = (text) => Date.parse(text) / 1000; // the records of `node history` have ISO 8601 times
  const when = (text) => el("span.moment", fmt.time(epoch(text)));
  const detail = (text) => text && el("div.quiet", fmt.plain(text));

  function signals({ signals: raised, record }) {
    const rows = [
      ...raised.map((each) => ({ ...each, raised: true })),
      ...[...record.signals]
        .reverse()
        .filter(({ signal }) => !raised.some((each) => each.signal === fmt.plain(signal)))
        .map((each) => ({ ...each, since: epoch(each.at) })),
    ];
    const columns = [
      { title: "Raised", cell: (row) => el("span.moment", fmt.time(row.since)) },
      {
        title: "Severity",
        cell: (row) =>
          row.raised ? Parts.state(row.severity) : el("span.quiet", `${row.severity}, cleared`),
      },
      { title: "Signal", wide: true, cell: (row) => [fmt.plain(row.signal), detail(row.detail)] },
    ];
    const list = table("signals", columns, rows, { key: (row) => row.signal, most: 10 });
    return card("Signals", rows.length ? list : el("p.empty", "It has raised none."));
  }

  function tests({ record }) {
    const about = ({ occasion, nodes, bandwidth, detail: text, excuse }) => [
      OCCASIONS[occasion],
      nodes.length > 1 && `, on ${fmt.counted(nodes.length, "node")}`,
      bandwidth !== null && `, ${fmt.number(bandwidth)} GB/s`,
      detail(text),
      excuse && detail(`It does not count: ${excuse}.`),
    ];
    const columns = [
      { title: "Ended", cell: (row) => when(row.at) },
      { title: "Result", cell: (row) => Parts.state(row.result) },
      { title: "Tested", wide: true, cell: about },
    ];
    const list = table("tests", columns, [...record.tests].reverse(), { most: 10 });
    return card("Tests", record.tests.length ? list : el("p.empty", "It has not been tested."));
  }

  function history({ hangs, record: { faults, remedies, quarantines } }) {
    const fault = (each) => [
      fmt.plain(each.reason),
      detail(
        each.back_at
          ? `Back after ${fmt.duration(each.out_seconds)}.`
          : `Out for ${fmt.duration(each.out_seconds)} so far.`,
      ),
      each.excuse && detail(`It adds no risk: ${each.excuse}.`),
      each.not_quarantined && detail(`Not quarantined: ${each.not_quarantined}`),
    ];
    const quarantine = (each) => [
      fmt.plain(each.reason),
      each.ended_at && detail(`Ended ${fmt.time(epoch(each.ended_at))}.`),
    ];
    const rows = [
      ...faults.map((each) => ({ at: each.at, kind: badge("fault", "bad"), what: fault(each) })),
      ...hangs.map((each) => ({
        at: new Date(each.began_at * 1000).toISOString(),
        kind: badge("hang", "warn"),
        what: [link("incident", each.id, each.headline), detail(each.reason)],
      })),
      ...remedies.map((each) => ({
        at: each.at,
        kind: badge("remedy"),
        what: [each.result, detail(each.detail)],
      })),
      ...quarantines.map((each) => ({
        at: each.at,
        kind: badge("quarantine", "warn"),
        what: quarantine(each),
      })),
    ].sort((a, b) => epoch(a.at) - epoch(b.at));
    const columns = [
      { title: "Time", cell: (row) => when(row.at) },
      { title: "Event", cell: (row) => row.kind },
      { title: "What happened", wide: true, cell: (row) => row.what },
    ];
    const list = table("node-history", columns, rows.reverse(), { most: 10 });
    return card("History", rows.length ? list : el("p.empty", "It has had no fault."));
  }

  function jobs({ jobs: { rows, more } }) {
    const columns = [
      { title: "Job", cell: (row) => link("job", row.id, row.name) },
      { title: "From", cell: ({ seq, since }) => Parts.moment({ seq, at: since }) },
      {
        title: "For",
        number: true,
        cell: (row) => fmt.duration((row.until ?? present.now.at) - row.since) + (row.until ? "" : " so far"),
      },
    ];
    const list = table("stays", columns, rows, { key: (row) => `${row.id} ${row.seq}`, most: 10 });
    return card(
      "Jobs",
      rows.length ? list : el("p.empty", "No job has run on it."),
      Parts.leftOut(more, "earlier ones are left out."),
    );
  }

  // Neither is a fault or changes the node's state, so nothing else at the top would show them.
  function blame({ hangs, kept_off: keptOff }) {
    const hang = hangs.at(-1);
    const keptOut = ({ id, name, until }) => [
      link("job", id, name),
      ` is kept off this node until ${fmt.time(until)} UTC. `,
    ];
    return (
      (hang || keptOff.length > 0) &&
      el(
        "p.notice",
        { id: "blame" },
        hang && [
          `A rank on this node was blamed for a hang at ${fmt.time(hang.began_at)} UTC: `,
          link("incident", hang.id, hang.headline),
          ". ",
        ],
        keptOff.map(keptOut),
      )
    );
  }

  view("node", async ({ id }) => {
    const node = id && (await get("node", id));
    if (!node) return missing("node", id);
    const { record } = node;
    const excused = record.faults.filter((fault) => !fault.counts).length;
    const [title, test] = [`Node ${fmt.plain(node.name)}`, record.tests.at(-1)];
    const body = [
      heading(
        title,
        Parts.state(node.state),
        node.rack && el("span.quiet", "in rack ", link("rack", node.rack)),
      ),
      blame(node),
      figures([
        ["Risk", record.risk.toFixed(2), "each fault adds 1, which fades"],
        ["Faults", fmt.number(record.faults.length), excused > 0 && `${fmt.number(excused)} not counted`],
        node.hangs.length > 0 && ["Hangs", fmt.number(node.hangs.length), "blamed on a rank here"],
        ["Out of service", record.faults.length ? fmt.duration(record.out_seconds) : "–", "after faults"],
        ["Last test", test?.result ?? "–", test && fmt.time(epoch(test.at))],
        record.quarantined_until && ["Quarantined until", record.quarantined_until.slice(0, 10)],
      ]),
      el("div.columns", Parts.standing(node, "How it stands"), Parts.commands(node.commands)),
      el("div.columns", { key: "checks" }, signals(node), tests(node)),
      el("div.columns", { key: "past" }, history(node), jobs(node)),
      node.incidents.length > 0 &&
        Parts.incidents("node-incidents", node.incidents, (row) => row.fates.join("; ")),
    ];
    return { title, body };
  });
})();
