// The fleet at any moment, from the tape.
//
//   const moment = await fleetAt(seq);     also fleetAtTime(epoch), and `present.fleet` for now
//   moment.seq, moment.at                  the commit and its time; of the present, its last change
//   moment.layouts, .racks, .jobs          Maps of Layout and RackView by rack, and of JobView by id

class Moment {
  layouts = new Map();
  racks = new Map();
  jobs = new Map();

  constructor(chunk, reaches = () => true) {
    this.apply(chunk.start);
    for (const frame of chunk.frames) {
      if (!reaches(frame)) break;
      this.apply(frame);
    }
  }

  apply(frame) {
    Object.assign(this, { seq: frame.seq, at: frame.at });
    for (const part of ["layouts", "racks", "jobs"]) {
      for (const [key, value] of Object.entries(frame[part] ?? {})) {
        if (value === null) this[part].delete(key);
        else this[part].set(key, value);
      }
    }
  }

  jobName(id) {
    return this.jobs.get(id)?.name ?? fmt.job(id);
  }
}

const KEPT_CHUNKS = 12;
const TIMES_IN_BLOCK = 4096; // as in documents.py
const tape = { index: null, chunks: new Map(), times: new Map() };

function forgetTape() {
  tape.index = null;
  tape.chunks.clear();
  tape.times.clear();
}

async function chunkStarts() {
  if (!(tape.index?.chunks.length > present.now.chunk)) tape.index = await get("tape");
  return tape.index.chunks;
}

// `enough` says whether a copy of the newest chunk, which grows, will do.
async function chunkOf(number, enough = (chunk) => chunk.seq >= present.now.seq) {
  let chunk = tape.chunks.get(number);
  if (!chunk || !(chunk.closed || enough(chunk))) chunk = await get("tape", number);
  return kept(tape.chunks, number, chunk);
}

function kept(parts, number, part) {
  if (!part) throw new Error(`This part of the log is not in the page. ${SAVED?.left_out ?? ""}`);
  parts.delete(number);
  parts.set(number, part);
  if (parts.size > KEPT_CHUNKS) parts.delete(parts.keys().next().value);
  return part;
}

// A commit that changes nothing on the map has no frame, but it has a time.
async function timeOf(seq) {
  const [number, place] = [Math.floor(seq / TIMES_IN_BLOCK), seq % TIMES_IN_BLOCK];
  const copy = tape.times.get(number);
  return kept(tape.times, number, place < copy?.at.length ? copy : await get("times", number)).at[place];
}

async function chunkWith(reaches) {
  return Math.max((await chunkStarts()).findLastIndex(reaches), 0);
}

async function fleetAt(seq) {
  const reaches = (mark) => mark.seq <= seq;
  const chunk = await chunkOf(await chunkWith(reaches), (copy) => copy.seq >= seq);
  return Object.assign(new Moment(chunk, reaches), { seq, at: await timeOf(seq) });
}

// After the last commit up to that time, as `rackward replay --at` has it.
async function fleetAtTime(at) {
  const [starts, number] = [await chunkStarts(), await chunkWith((mark) => mark.at <= at)];
  let [low, high] = [starts[number].seq, starts[number + 1]?.seq ?? present.now.seq];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if ((await timeOf(middle)) <= at) low = middle;
    else high = middle - 1;
  }
  return fleetAt(low);
}

// The nearest commit that changed the map, after `seq` (way 1) or before it (way -1). Null if there is none.
async function changeBeside(seq, way) {
  const count = (await chunkStarts()).length;
  for (let number = await chunkWith((mark) => mark.seq <= seq); number >= 0 && number < count; number += way) {
    const { frames } = await chunkOf(number);
    const frame = way > 0 ? frames.find((each) => each.seq > seq) : frames.findLast((each) => each.seq < seq);
    if (frame) return frame.seq;
  }
  return null;
}
