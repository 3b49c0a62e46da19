// Makes the page look like freshly built nodes, changing only what differs. The nodes that stay keep their
// focus, selection and scroll position, and the row that the user points at keeps its place on the screen.

let pointer = null;
addEventListener("pointermove", (event) => (pointer = event));
addEventListener("pointerdown", (event) => (pointer = event));
document.documentElement.addEventListener("mouseleave", () => (pointer = null));

const identity = (node) => [node.nodeName, node.getAttribute?.("class"), node.dataset?.key].join(" ");
const rowOf = (node) => node?.closest("[data-row]");
const isInUse = (row) => row?.matches(".gap, :has(button)");

export function patch(parent, freshNodes, rowsInUse = []) {
  const unmatched = new Map();
  for (const node of parent.childNodes) {
    if (!unmatched.has(identity(node))) unmatched.set(identity(node), []);
    unmatched.get(identity(node)).push(node);
  }
  const pairs = [...freshNodes].map((fresh) => [unmatched.get(identity(fresh))?.shift(), fresh]);
  const gone = [...unmatched.values()].flat();
  for (const node of gone) rowsInUse.includes(node) ? leaveGap(node) : node.remove();

  let next = parent.firstChild;
  for (const [old, fresh] of pairs) {
    while (gone.includes(next)) next = next.nextSibling;
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? fresh, next);
    if (old) update(old, fresh, rowsInUse);
  }
}

function update(old, fresh, rowsInUse) {
  if (old.nodeType === Node.TEXT_NODE) return updateText(old, fresh.data);
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  Object.assign(old, fresh.handlers);
  patch(old, fresh.childNodes, rowsInUse);
}

// Only the part that differs, so that a selection in the rest survives.
function updateText(node, text) {
  const old = node.data;
  if (old === text) return;
  let [start, end] = [0, 0];
  while (old[start] === text[start]) start++;
  while (start + end < Math.min(old.length, text.length) && old.at(-1 - end) === text.at(-1 - end)) end++;
  node.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
}

// Else the next row would slide under a second click.
function leaveGap(row) {
  if (row.matches(".gap")) return;
  const note = row.matches("tr") ? Object.assign(document.createElement("td"), { colSpan: row.cells.length }) : document.createElement("div");
  note.textContent = "No longer listed.";
  row.style.height = `${row.getBoundingClientRect().height}px`;
  row.className = "gap";
  row.replaceChildren(note);
}

export function redraw(root, freshNodes) {
  const focused = root.contains(document.activeElement) ? document.activeElement : null;
  const [focusedCell, focusedRow] = [focused?.parentNode, rowOf(focused)];
  const pointedRow = pointer && rowOf(document.elementFromPoint(pointer.clientX, pointer.clientY));
  const rowsInUse = [pointedRow, focused?.matches(":focus-visible") ? focusedRow : null].filter(isInUse);
  const [anchor] = rowsInUse;
  const top = anchor?.getBoundingClientRect().top;

  patch(root, freshNodes, rowsInUse);

  if (anchor?.isConnected) moveBack(root, anchor.getBoundingClientRect().top - top);
  else root.style.paddingTop = document.body.style.minHeight = "";
  if (focused && !focused.isConnected) {
    const heirs = [focusedCell.querySelector("button:last-of-type"), focusedRow, root];
    heirs.find((node) => node?.isConnected).focus({ preventScroll: true });
  }
}

// By scrolling, with room made at either end of the page if there is none.
function moveBack(root, distance) {
  if (Math.abs(distance) < 1) return;
  const offset = scrollY - parseFloat(root.style.paddingTop || "0") + distance;
  root.style.paddingTop = `${Math.max(-offset, 0)}px`;
  document.body.style.minHeight = `${Math.max(offset, 0) + innerHeight}px`;
  scrollTo(scrollX, Math.max(offset, 0));
}
