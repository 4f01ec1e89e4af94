// Keeps `present` up to date, and says so where it cannot.

const RETRY_MS = [250, 500, 1000, 2000, 3000];
const connection = { problem: null, heardAt: null, wake: () => {} };

async function connect() {
  for (let failures = 0; ; ) {
    try {
      if (!SAVED && !token) throw new Unanswered("No token.", 401);
      // After a break the server may be another, with another log.
      if (connection.problem || !present.fleet) await loadPresent();
      else await followChanges().then(() => (failures = 0));
      Object.assign(connection, { problem: null, heardAt: Date.now() / 1000 });
      redrawSoon();
    } catch (error) {
      if (!(error instanceof Unanswered)) reportError(error);
      connection.problem = error;
      failures++;
    }
    showConnection();
    if (SAVED) return;
    if (connection.problem) await pause(connection.problem.status === 401 ? null : (RETRY_MS[failures - 1] ?? RETRY_MS.at(-1)));
  }
}

function pause(ms) {
  return new Promise((resolve) => {
    connection.wake = resolve;
    if (ms !== null) setTimeout(resolve, ms);
  });
}

async function loadPresent() {
  const now = await get("now");
  const chunk = now && (await get("tape", now.chunk));
  if (!chunk) throw new Unanswered("The server has no data.");
  forgetTape();
  Object.assign(present, { now, fleet: Object.assign(new Moment(chunk), { seq: chunk.seq }) });
}

async function followChanges() {
  const changes = await fromServer(`changes?after=${present.fleet.seq}`);
  if (!changes || changes.afresh || changes.now.first_at !== present.now.first_at) return loadPresent();
  for (const frame of changes.frames) present.fleet.apply(frame);
  present.now = changes.now;
  present.fleet.seq = changes.now.seq;
}

function showConnection() {
  const [{ now }, { problem, heardAt }] = [present, connection];
  const refused = problem?.status === 401;
  const notice = (tone, title, ...text) => el("p.notice", { class: tone, key: title }, el("b", title), " ", text);
  const age = now && `What you see is from ${fmt.clock(heardAt)} UTC. `;
  const reading = now && now.reading !== null;
  patch(
    byId("notices"),
    problem && !refused && notice("bad", now ? "The page cannot reach the console's server." : "No data yet.", `${problem.message} `, age, !SAVED && "It will catch up by itself."),
    refused && now && notice("bad", "The server no longer takes this page's token.", age, "Open the address in its console-url file again."),
    !problem && now.unreachable && notice(
      "bad",
      "The console cannot reach the log.",
      `What you see is from ${fmt.clock(now.at)} UTC. It keeps trying, and will catch up by itself. `,
      "Its last try gave this error: ",
      withCode(now.unreachable),
    ),
    now?.damage && notice("warn", "The log is damaged, and this page ends at the damage.", now.damage),
    reading && notice("warn", "The server is still reading the log.", "This is not the present yet."),
  );
  showState();
  patch(byId("cluster"), now && `on ${now.cluster}`);
  showTitle();
  byId("cluster").title = now?.source ?? "";
  if (refused && !now) showPage(tokenPage(), "token", "token");
}

// The badge in the header. Only a view of the present is ever called live.
function showState() {
  const [{ now }, { problem }] = [present, connection];
  const [text, tone] =
    problem?.status === 401 ? ["No access", "warn"]
    : problem && !SAVED ? ["Offline", "bad"]
    : now?.unreachable ? ["Log unreachable", "bad"]
    : now && now.reading !== null ? [`Reading ${Math.floor(100 * now.reading)}%`, "warn"]
    : drawn.past !== null ? [`Past: ${fmt.time(drawn.past)}`, "warn"]
    : SAVED ? ["Saved report"]
    : now.live && !now.damage ? ["Live", "good"]
    : ["Recorded log"];
  patch(byId("connection"), badge(text, tone));
}

function tokenPage() {
  const body = card(
    token ? "The server does not take this token" : "This page needs its token",
    el("p", "Open the console's whole address once, and this browser remembers the token in it."),
    el("p", "Rackward prints the address when it starts in a terminal, and keeps it in the file ", el("code", "console-url"), " of its directory."),
  );
  return { title: "No access", body };
}

addEventListener("online", () => connection.wake());
// Another tab was opened with the token.
addEventListener("storage", () => {
  if (!SAVED) token = takeToken() ?? token;
  connection.wake();
});
