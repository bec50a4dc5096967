// The charts of rates, from the readings that this page has made.

const KEPT_READINGS = 300;
const LONGEST_GAP_SECONDS = 5; // a longer one, as after a pause, is drawn as a gap

const rates = (names) => (now, before) =>
  Object.entries(names).map(([label, name]) => [
    label,
    before && (now.totals[name] - before.totals[name]) / (now.seconds - before.seconds),
  ]);

// Interpolates within a bucket, as Prometheus does. Past the last bound, it is that bound.
function quantile(share, now, before) {
  const { bounds } = now.latency;
  const counts = now.latency.counts.map((count, i) => count - (before.latency.counts[i] ?? 0));
  let rank = share * counts.reduce((sum, count) => sum + count, 0);
  if (!rank) return null;
  for (const [i, upper] of bounds.entries()) {
    const lower = bounds[i - 1] ?? 0;
    if (rank <= counts[i]) return lower + ((upper - lower) * rank) / counts[i];
    rank -= counts[i];
  }
  return bounds.at(-1);
}

const latency = (now, before) => [50, 99].map((p) => [`p${p}`, before && quantile(p / 100, now, before)]);

const POLLED = [
  { name: "Ops per second", unit: "count", read: rates({ ops: "ops" }), always: true },
  { name: "Op latency", unit: "seconds", read: latency, limit: (now) => now.latency.bounds.at(-1) },
  { name: "Steps per second", unit: "count", read: rates({ steps: "steps" }) },
  { name: "Syncs per second", unit: "count", read: rates({ syncs: "syncs" }) },
  { name: "Placement warnings per second", unit: "count", read: rates({ warnings: "warnings" }) },
  { name: "Bytes copied per second", unit: "bytes", read: rates({ up: "uploaded", down: "downloaded", across: "between" }) },
  // With steps, its whole history is drawn instead.
  { name: "Memory", unit: "bytes", read: (now) => (now.last_step ? [] : Object.entries(now.memory)) },
];

let [points, lastPulse] = [[], null];

function rateCharts(now, hasEnded) {
  if (lastPulse?.started !== now.started) [points, lastPulse] = [[], null];
  const elapsed = lastPulse ? now.seconds - lastPulse.seconds : Infinity;
  // A last reading spans only part of a second.
  if (elapsed > 0 && !(hasEnded && lastPulse)) {
    const since = elapsed <= LONGEST_GAP_SECONDS ? lastPulse : null;
    const values = POLLED.map(({ read }) => new Map(read(now, since)));
    points = [...points, { at: now.started + now.seconds, values }].slice(-KEPT_READINGS);
    lastPulse = now;
  }
  return POLLED.map(({ limit, ...chart }, i) => {
    const labels = [...points.at(-1).values[i].keys()];
    const lines = labels.map((label) => [label, points.map(({ values }) => values[i].get(label) ?? null)]);
    return { ...chart, times: points.map(({ at }) => at), lines: Object.fromEntries(lines), limit: limit?.(now), hasGaps: true };
  });
}
