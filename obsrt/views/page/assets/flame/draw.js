// The source of flame.js. After a change, run build.sh.
import flamegraph from "d3-flame-graph";
import { select } from "d3-selection";

const ROW_PIXELS = 20;
const HINT = "Your own code is orange. Point at a box for its time. Click or tap to zoom, and on the top box to go back.";
const COLOURS = { users: "#f5b56b", others: "#b9d3c2", found: "#e49cf0" };

// The library writes into the tree that it is given.
const copy = (box) => ({ ...box, children: box.children.map(copy) });
const pathOf = (box) => box.ancestors().reverse().slice(1).map((each) => each.data.name).join("\n");

function create(parent, choices, duration) {
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const search = make("input", { type: "search", placeholder: "Search", ariaLabel: "Search", value: choices.get("search") });
  const [found, caption, canvas] = [make("span", { className: "flame-found" }), make("p", { className: "flame-caption" }), make("div")];
  const section = make("section", { className: "flame", ariaLabel: "Flame graph" });
  section.append(make("h2", { textContent: "Flame graph" }), search, found, caption, canvas);
  parent.append(section);

  let tree, width;
  let pointedAt = null; // a path, since a redraw replaces the boxes
  const amount = (seconds) => `${duration(seconds)}, ${((100 * seconds) / (tree.value || 1)).toFixed(1)}%`;
  const label = ({ data }) => `${amount(data.value)}: ${data.name}`;
  const isFound = (box) => search.value && box.name.toLowerCase().includes(search.value.toLowerCase());
  const foundIn = (box) => (isFound(box) ? box.value : box.children.reduce((sum, each) => sum + foundIn(each), 0));

  // As far as the tree still has it.
  function boxAt(path) {
    let box = select(canvas).datum();
    for (const name of path.split("\n")) box = box.children?.find((each) => each.data.name === name) ?? box;
    return box;
  }

  function describe() {
    const path = pointedAt ?? (choices.get("zoom") || null);
    caption.textContent = path === null ? HINT : label(boxAt(path));
  }

  const chart = flamegraph()
    .inverted(true)
    .cellHeight(ROW_PIXELS)
    .minFrameSize(1)
    .transitionDuration(0)
    .resetHeightOnZoom(true)
    .setColorMapper(({ data }) => COLOURS[isFound(data) ? "found" : data.is_users ? "users" : "others"])
    .setLabelHandler(label)
    .onClick((box) => {
      choices.set("zoom", pathOf(box));
      describe();
    });

  canvas.onpointermove = ({ target }) => {
    const box = target.closest("g.frame")?.__data__;
    pointedAt = box ? pathOf(box) : null;
    describe();
  };
  canvas.onpointerleave = () => {
    pointedAt = null;
    describe();
  };

  function draw(latest) {
    tree = latest;
    section.hidden = !tree;
    width = canvas.clientWidth;
    if (!width) return; // hidden: it is drawn when it gets a size
    const zoom = choices.get("zoom");
    select(canvas).datum(copy(tree)).call(chart.width(width));
    chart.zoomTo(boxAt(zoom));
    choices.set("zoom", zoom); // zoomTo counts as a click
    found.textContent = search.value && ` ${amount(foundIn(tree))} found`;
    describe();
  }

  search.oninput = () => {
    choices.set("search", search.value);
    draw(tree);
  };
  // Drawing changes the height, which an observer may not do within its own call.
  new ResizeObserver(() => requestAnimationFrame(() => canvas.clientWidth !== width && draw(tree))).observe(canvas);
  return draw;
}

// Draws a report's `flame`, or with null hides it. A later call redraws it.
window.drawFlame = (parent, tree, choices, duration) => (parent.draw ??= create(parent, choices, duration))(tree);
