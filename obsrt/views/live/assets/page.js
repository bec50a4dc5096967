// Polls the endpoint and fills the page.
import { breakdown } from "./breakdown.js";
import { charts } from "./charts.js";
import { element, format, setChildren, setText } from "./format.js";
import { tables } from "./tables.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;
const HELD_TIMEOUT_MS = 60000;

const byId = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const addToCharts = charts(byId("step-charts"), byId("charts"));
const [showFaults, showStepTables, showCounts] = ["faults", "step-tables", "tables"].map((id) => tables(byId(id)));
let latest = null;
let shown = null;
let answers = true;
let paused = false;

function tiles({ totals, step_seconds, history, job, memory }) {
  const count = (name) => format.count(totals[name]);
  const last = history.times.at(-1);
  const ago = last && !job.ended && (job.now - last < 1 ? "the last just now" : `the last ${format.span(job.now - last)} ago`);
  return [
    ["Step time", step_seconds == null ? "-" : format.seconds(step_seconds), step_seconds != null && "on average"],
    ["Steps", count("steps"), ago],
    ...memory.map(({ device, used, total }) => [`Memory, ${device}`, format.bytes(used), total && `of ${format.bytes(total)}`]),
    ["Ops", count("ops")],
    ["Copies", count("copies")],
    ["Syncs", count("syncs")],
    ["Placement warnings", count("warnings"), "", totals.warnings > 0],
    ["Placement errors", count("errors"), "", totals.errors > 0],
  ].map(([label, value, note, bad]) =>
    element("div", {}, element("dt", {}, label), element("dd", { className: bad ? "bad" : "" }, value), element("dd", {}, note || "")),
  );
}

function show(now) {
  const { job, anatomy } = now;
  const { version, torch, probe } = now.build;
  document.title = `${job.program} - obsrt`;
  setText(byId("program"), job.program);
  const age = `${job.ended ? "ran for" : "up"} ${format.span(now.seconds)}`;
  setText(byId("build"), `pid ${job.pid}, ${age}; obsrt ${version}, torch ${torch}, ${probe} probe`);
  setText(byId("verdict"), now.verdict);
  setChildren(byId("breakdown"), breakdown(anatomy));
  setChildren(byId("totals"), tiles(now));
  addToCharts(now);
  showFaults(now.tables.slice(0, 1));
  showStepTables(now.step_tables);
  showCounts(now.tables.slice(1));
  byId("stacks").hidden = !anatomy?.flame?.children.length;
  if (!byId("stacks").hidden) drawFlame(byId("flame"), anatomy.flame);
}

function update() {
  if (!paused && latest !== shown) show((shown = latest));
  const job = latest?.job;
  const sentences = (job?.endings ?? []).map((each) => each.replace(/\.?$/, "."));
  if (latest?.stall) sentences.push(latest.stall);
  let status = latest?.stall ? "Stalled" : "Live";
  if (job?.ended) {
    status = `Ended at ${format.moment(job.ended)}`;
  } else if (!answers) {
    status = "The program does not answer";
    if (job) sentences.push(`These figures are from ${format.moment(job.now)}. What happened since is not known.`);
  }
  setText(byId("status"), paused ? "Paused" : status);
  setText(byId("ending"), paused ? "" : sentences.join(" "));
  for (const id of ["status", "ending"]) {
    byId(id).classList.toggle("bad", Boolean(job?.failed || latest?.stall || !(answers || job?.ended)));
  }
}

async function read(path, timeout) {
  try {
    const answer = await fetch(path, { cache: "no-store", signal: AbortSignal.timeout(timeout) });
    return await answer.json();
  } catch {
    return null;
  }
}

function take(now) {
  const isSameJob = latest?.job.started === now.job.started;
  if (isSameJob && latest.job.ended) return; // a poll that the last figures overtook
  // An ended process has no memory to read.
  latest = isSameJob && !now.memory.length ? { ...now, memory: latest.memory } : now;
}

async function poll() {
  for (;;) {
    if (!paused && !document.hidden) {
      const now = await read("live.json", TIMEOUT_MS);
      answers = Boolean(now);
      if (now) take(now);
      update();
    }
    await sleep(POLL_MS);
  }
}

// The port closes with the job, so its last figures go to a request that is already waiting.
async function awaitEnd() {
  for (;;) {
    const pace = sleep(POLL_MS);
    const last = await read("last.json", HELD_TIMEOUT_MS);
    if (last) {
      take(last);
      update();
    }
    await pace;
  }
}

byId("pause").onclick = ({ target }) => {
  target.ariaPressed = paused = !paused;
  update();
};

awaitEnd();
poll();
