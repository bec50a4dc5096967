// Charts over time, each with one unit.

const HEIGHT = 150;
const LEAST_SECONDS = 10;
const DOTS_UP_TO = 40;
const CLOCK_STEPS = [0.001, 0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 300, 900, 3600, 21600, 86400, 604800];
const POWERS_OF_TWO = Array.from({ length: 50 }, (_, i) => 2 ** i);

// A function, so that each redraw follows the colour scheme.
const colour = (name) => () => getComputedStyle(document.querySelector("main")).getPropertyValue(name);

// A line needs two points, so one with no neighbour gets a dot. So do all, while they are few.
function dots(plot, line) {
  const values = plot.data[line];
  const present = [...values.keys()].filter((i) => values[i] != null);
  if (present.length <= DOTS_UP_TO) return present;
  return plot.series[line].spanGaps ? null : present.filter((i) => values[i - 1] == null && values[i + 1] == null);
}

// Returns the function that draws `lines`, an object of arrays. It hides a chart with only zeros,
// unless `always`. A value equal to `limit` reads as "over" it.
function plot(parent, { name: title, unit, hasGaps, always }) {
  const [text, spanGaps] = [format[unit], !hasGaps];
  const holder = element("div");
  const section = element("section", { ariaLabel: title, hidden: true }, element("h2", {}, title), holder);
  parent.append(section);
  let [drawn, names, range, over] = [];

  function make(labels) {
    const axis = { stroke: colour("--part-4"), grid: { stroke: colour("--rule"), width: 1 }, ticks: { show: false } };
    const tick = (step) => (at) =>
      step < 1 ? format.clock(at) + (at % 1).toFixed(step < 0.1 ? 3 : 1).slice(1) : step < 86400 ? format.clock(at) : new Date(at * 1000).toLocaleDateString("en", { month: "short", day: "numeric" });
    const options = {
      width: holder.clientWidth,
      height: HEIGHT,
      padding: [10, 28, 0, 0],
      cursor: { drag: { x: false } },
      scales: { x: { range: () => range }, y: { range: (_, low, high) => [0, high * 1.1 || 1] } },
      axes: [
        { ...axis, size: 24, space: 85, incrs: CLOCK_STEPS, values: (_, ticks, i, space, step) => ticks.map(tick(step)) },
        {
          ...axis,
          size: 68,
          values: (_, ticks) => ticks.map((each) => (each ? text(each) : "0")),
          ...(text === format.bytes && { incrs: POWERS_OF_TWO }),
        },
      ],
      series: [
        {},
        ...labels.map((label, i) => ({
          label,
          spanGaps,
          stroke: colour(`--part-${i % 5}`),
          width: 2,
          points: { show: false, filter: dots, size: 5, fill: colour(`--part-${i % 5}`) },
          value: (plot, value, line, hovered) => {
            const latest = spanGaps ? plot.data[line]?.findLast((x) => x != null) : plot.data[line]?.at(-1);
            const shown = plot.cursor.left >= 0 && hovered != null ? value : latest;
            return shown == null ? "-" : (shown === over ? "over " : "") + text(shown);
          },
        })),
      ],
    };
    return new uPlot(options, [[], ...labels.map(() => [])], holder);
  }

  new ResizeObserver(() => holder.clientWidth && drawn?.setSize({ width: holder.clientWidth, height: HEIGHT })).observe(holder);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawn?.redraw());

  return ({ times, lines, limit }, now = times.at(-1)) => {
    section.hidden = !always && !Object.values(lines).some((values) => values.some(Boolean));
    if (section.hidden) return;
    // Up to now, so that a job that has stopped stepping leaves a gap.
    range = [Math.min(times[0], now - (hasGaps ? LEAST_SECONDS : 0.001)), Math.max(times.at(-1), now)];
    over = limit;
    if (names !== (names = JSON.stringify(Object.keys(lines)))) {
      drawn?.destroy();
      drawn = make(Object.keys(lines));
    }
    drawn.setData([times, ...Object.values(lines)]);
    drawn.setLegend({ idx: drawn.cursor.idx ?? times.length - 1 });
  };
}

function drawCharts(parent, charts, now) {
  const names = charts.map(({ name }) => name).join();
  if (parent.names !== names) {
    parent.replaceChildren();
    Object.assign(parent, { names, plots: charts.map((chart) => plot(parent, chart)) });
  }
  for (const [i, chart] of charts.entries()) parent.plots[i](chart, now);
}
