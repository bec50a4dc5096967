// What the scripts share. The endpoint and a report's file each join them into one.

const digits = (value) => Number(value.toPrecision(3)).toLocaleString("en");

function scaled(value, units) {
  const [scale, unit] = units.find(([scale]) => value >= scale) ?? units.at(-1);
  return `${digits(value / scale)} ${unit}`.trim();
}

const format = {
  clock: (at) => new Date(at * 1000).toLocaleTimeString("en-GB"),
  count: (value) => scaled(value, [[1e6, "M"], [1e3, "k"], [1, ""]]),
  seconds: (value) => scaled(value, [[1, "s"], [1e-3, "ms"], [1e-6, "us"]]),
  bytes: (value) =>
    scaled(value, [[2 ** 40, "TiB"], [2 ** 30, "GiB"], [2 ** 20, "MiB"], [1024, "KiB"], [1, "B"]]),
};

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The reader's choices stand in the address, so they survive a reload and can be passed on.
const choices = {
  all: () => new URLSearchParams(location.hash.slice(1)),
  get: (name) => choices.all().get(name) ?? "",
  set(name, value) {
    const all = choices.all();
    value ? all.set(name, value) : all.delete(name);
    history.replaceState(null, "", `#${all}`);
  },
};
