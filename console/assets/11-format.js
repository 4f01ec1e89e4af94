// Numbers, times and names as text, in the forms that the commands print. Times are UTC.
//
//   fmt.number(1234.5) "1,235"   fmt.share(0.973) "97.3%"   fmt.counted(2, "node") "2 nodes"
//   fmt.duration(150) "2.5 min"  fmt.time(t) "2027-01-05 14:22:07"   fmt.clock(t) "14:22:07"
//   fmt.plain(name) escapes invisible characters   fmt.hosts(names) "a[01-03,07]"   fmt.job("llm#7") "llm"
//
// A figure that is null is a dash.

const orDash = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

const fmt = {
  number: orDash((amount) => (amount > 0 && amount < 10 && amount % 1 ? amount.toFixed(1) : WHOLE.format(amount))),
  share: orDash((share) => `${(100 * share).toFixed(1)}%`),
  counted: (count, noun) => `${fmt.number(count)} ${noun}${count === 1 ? "" : "s"}`,
  time: orDash((at) => new Date(at * 1000).toISOString().slice(0, 19).replace("T", " ")),
  clock: orDash((at) => fmt.time(at).slice(11)),
  job: (id) => fmt.plain(id.replace(/#[^#]*$/, "")),

  duration: orDash((length) => {
    const seconds = Math.max(length, 0);
    if (seconds > 0 && seconds < 0.0995) return `${Math.max(Math.round(seconds * 1000), 1)} ms`;
    const units = [["s", 1, 60], ["min", 60, 60], ["h", 3600, 48], ["days", 86400, Infinity]];
    const [unit, size] = units.find(([, size, below]) => seconds / size < below - 0.5);
    return `${Number((seconds / size).toFixed(seconds / size < 10 ? 1 : 0))} ${unit}`;
  }),

  plain: (text) =>
    text.replace(/(?! )[\p{C}\p{Z}]/gu, (char) => {
      const code = char.codePointAt(0);
      const [letter, width] = code < 0x100 ? ["x", 2] : code < 0x10000 ? ["u", 4] : ["U", 8];
      return `\\${letter}${code.toString(16).padStart(width, "0")}`;
    }),

  // A Slurm host list, which names exactly these nodes.
  hosts(names) {
    const parts = names.map((name) => /^(.*?)(\d{1,15})(\D*)$/s.exec(name)?.slice(1) ?? [name, "", ""]);
    const lists = [...grouped(parts, ([head, digits, tail]) => JSON.stringify([head, !digits, tail])).values()];
    const text = lists.map((list) => {
      if (list.length === 1) return list[0].join("");
      const runs = [];
      for (const digits of list.map((part) => part[1]).sort((a, b) => a.length - b.length || a - b)) {
        const run = runs.at(-1);
        if (run && digits === String(Number(run.at(-1)) + 1).padStart(run[0].length, "0")) run[1] = digits;
        else runs.push([digits]);
      }
      return `${list[0][0]}[${runs.map((run) => run.join("-")).join(",")}]${list[0][2]}`;
    });
    return fmt.plain(text.join(","));
  },
};
