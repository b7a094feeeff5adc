// Brings the page up to date by changing only what differs, so that scrolling, selection and hovering go on.

/** What an element is drawn from, for those that respond to the pointer. @type {WeakMap<Node, Plot>} */
export const drawnFrom = new WeakMap();

/** @param {string} id @param {(HTMLElement | false | null | undefined)[]} children */
export function show(id, children) {
  const wanted = children.flatMap((child) => (child ? [child] : []));
  patchChildren(/** @type {HTMLElement} */ (document.getElementById(id)), wanted);
  document.dispatchEvent(new Event("shown"));
}

/** Equal for nodes that stand for the same thing. @param {Node} node */
const identity = (node) => (node instanceof HTMLElement && node.dataset.key) || node.nodeName;

/** @param {Element} parent @param {Node[]} wanted */
function patchChildren(parent, wanted) {
  const unused = [...parent.childNodes];
  const nodes = wanted.map((node) => {
    const place = unused.findIndex((old) => identity(old) === identity(node));
    return place < 0 ? node : patch(unused.splice(place, 1)[0], node);
  });
  unused.forEach((old) => old.remove());
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

/** @param {Node} old @param {Node} node */
function patch(old, node) {
  if (!(old instanceof Element && node instanceof Element)) {
    const selection = getSelection();
    const isSelected = !!selection && !selection.isCollapsed && selection.containsNode(old, true);
    if (old.nodeValue !== node.nodeValue && !isSelected) old.nodeValue = node.nodeValue;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    // The page's policy allows a style to be set only as a property.
    if (name === "style" && old instanceof HTMLElement) old.style.cssText = value ?? "";
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const source = drawnFrom.get(node);
  if (source) drawnFrom.set(old, source);
  patchChildren(old, [...node.childNodes]);
  return old;
}
