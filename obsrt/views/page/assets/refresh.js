// Sorts the tables, and brings the page up to date.

const collator = new Intl.Collator("en", { numeric: true });

// The choice for a table is a column's name, after a minus if it is descending.
function sortTables(root) {
  for (const table of root.querySelectorAll("table[aria-label]")) {
    const choice = choices.get(table.getAttribute("aria-label"));
    const sign = choice.startsWith("-") ? -1 : 1;
    for (const head of table.tHead.rows[0].cells) {
      head.removeAttribute("aria-sort");
      if (head.textContent !== choice.replace(/^-/, "")) continue;
      head.setAttribute("aria-sort", sign < 0 ? "descending" : "ascending");
      const compare = head.matches(".text, .code")
        ? (a, b) => collator.compare(a.textContent, b.textContent)
        : (a, b) => a.dataset.value - b.dataset.value;
      const [body, at] = [table.tBodies[0], head.cellIndex];
      body.append(...[...body.rows].sort((a, b) => sign * compare(a.cells[at], b.cells[at])));
    }
  }
}

addEventListener("click", ({ target }) => {
  const head = target.closest("thead th");
  if (!head) return;
  const order = head.getAttribute("aria-sort");
  const descends = order ? order === "ascending" : !head.matches(".text, .code");
  choices.set(head.closest("table").getAttribute("aria-label"), (descends ? "-" : "") + head.textContent);
  sortTables(document);
});

// Only what differs is written, so that selections, focus and scroll positions stay.
function match(shown, latest) {
  while (shown.childNodes.length > latest.childNodes.length) shown.lastChild.remove();
  for (const [i, node] of [...latest.childNodes].entries()) {
    const old = shown.childNodes[i];
    if (!old) shown.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old.nodeType === Node.TEXT_NODE) old.data === node.data || (old.data = node.data);
    else if (!old.dataset.drawn && !old.isEqualNode(node)) {
      for (const name of old.getAttributeNames()) name === "open" || node.hasAttribute(name) || old.removeAttribute(name);
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      match(old, node);
    }
  }
}

function refresh(main, html) {
  const { content } = element("template", { innerHTML: html });
  sortTables(content);
  match(main, content);
}
