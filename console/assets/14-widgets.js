// The parts that views are made of. 10-base.css has their styles, and lists the classes for general use.
//
//   heading(title, badge("running", "good"), "more")   the view's h1, and what stands beside it
//   card("Title", ...children)                         the title may be null, or [title, what stands beside it]
//   figures([["Goodput", "97%", "a note"], …])         a row of large numbers
//   facts([["Pool", "main"], …])                       names and values; a row that is false is left out
//   badge(text, tone)                                  the tone is "good", "warn", "bad" or none
//   command("rackward why llm")                        a command with a button that copies it
//   table("incidents", columns, rows, {sort: "Cost", descending: true, key: (row) => row.id, most: 100})
//
// A column is {title, cell: (row) => children, value: (row) => what it sorts by, number: true, wide: true}. One
// with no `value` cannot be sorted. On a phone each row becomes a block, in which a `wide` cell has its own line.

function heading(title, ...beside) {
  return el("div.heading", el("h1.name", title), beside);
}

function card(title, ...children) {
  const [name, ...beside] = [title].flat();
  const key = typeof name === "string" ? name : null;
  return el("section.card", { key }, name && el("div.card-head", el("h2", name), beside), children);
}

function figures(rows) {
  const figure = ([name, value, note]) => el("div", el("dt", name), el("dd.value", value), note && el("dd", note));
  return el("dl.figures", rows.filter(Boolean).map(figure));
}

function facts(rows) {
  return el("dl.facts", rows.filter(Boolean).map(([name, value]) => [el("dt", name), el("dd", value)]));
}

function badge(text, tone) {
  return el("span.badge", { class: tone }, text);
}

function command(text) {
  const button = el("button", { type: "button", "aria-label": `Copy: ${text}`, onclick: copyCommand }, "Copy");
  return el("div.command", { key: text }, el("code", text), button);
}

async function copyCommand({ currentTarget: button }) {
  const code = button.previousSibling;
  let copied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // Plain HTTP to another host has no clipboard API.
    getSelection().selectAllChildren(code);
    copied = document.execCommand("copy");
  }
  announce(copied ? "Copied." : "The command is selected. Copy it with the keyboard.");
  if (copied) button.animate({ "--copied": [1, 1] }, 1500);
}

const TABLES = new Map();
const byName = new Intl.Collator("en", { numeric: true }).compare;

function table(name, columns, rows, { sort = null, descending = false, key, most = 100 } = {}) {
  if (!TABLES.has(name)) TABLES.set(name, { sort, descending, most });
  const state = TABLES.get(name);
  const change = (changes) => () => (Object.assign(state, changes), redraw());
  const shown = columns.filter(Boolean);
  const value = shown.find((column) => column.title === state.sort)?.value;
  const sorted = value ? [...rows].sort((a, b) => inOrder(value(a), value(b), state.descending)) : rows;
  const classOf = (column) => (column.number ? "n" : column.wide ? "wide" : null);
  const head = (column) => {
    const chosen = column.title === state.sort;
    const onclick = change({ sort: column.title, descending: chosen ? !state.descending : Boolean(column.number) });
    const order = chosen ? (state.descending ? "descending" : "ascending") : null;
    const title = column.value ? el("button", { type: "button", onclick }, column.title) : column.title;
    return el("th", { scope: "col", class: classOf(column), "aria-sort": order }, title);
  };
  const cell = (row) => (column) => el("td", { class: classOf(column), "data-title": column.title }, [column.cell(row)]);
  const line = (row) => el("tr", { key: key?.(row) }, shown.map(cell(row)));
  const rest = rows.length - state.most;
  const more = `Show ${fmt.number(Math.min(rest, state.most))} more of ${fmt.number(rows.length)}`;
  return el(
    "div.table",
    { key: name, "data-table": name },
    el("table", el("thead", el("tr", shown.map(head))), el("tbody", sorted.slice(0, state.most).map(line))),
    rest > 0 && el("button.more", { type: "button", onclick: change({ most: state.most * 2 }) }, more),
  );
}

// What has no value comes last in either order.
function inOrder(a, b, descending) {
  if ((a ?? null) === null || (b ?? null) === null) return ((a ?? null) === null) - ((b ?? null) === null);
  return (typeof a === "string" ? byName(a, b) : (a > b) - (a < b)) * (descending ? -1 : 1);
}
