// Building blocks. Strings only ever become text nodes, so no name can become markup.

/** @typedef {Node | string | false | null | undefined} Child */

/** @param {string} tag With its classes, as in "div.card". @param {Child[]} children */
export function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  node.append(...children.flatMap((child) => (child ? [child] : [])));
  return node;
}

/**
 * Leaves unchanged children in place, so that selected text and scrolled tables survive a refresh.
 * @param {string} id @param {(HTMLElement | false | null | undefined)[]} children
 */
export function show(id, children) {
  const parent = /** @type {HTMLElement} */ (document.getElementById(id));
  const wanted = children.flatMap((child) => (child ? [child] : []));
  wanted.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  [...parent.children].slice(wanted.length).forEach((old) => old.remove());
}

/** @param {string} title @param {Child} aside @param {Child[]} children */
export function card(title, aside, ...children) {
  return element("section.card", element("div.heading", element("h2", title), aside), ...children);
}

/** @param {string[]} heads @param {Child[][]} rows @param {number} firstNumeric A column's index. */
export function table(heads, rows, firstNumeric) {
  /** @param {string} tag @param {Child[]} cells */
  const row = (tag, cells) =>
    element("tr", ...cells.map((cell, index) => element(index < firstNumeric ? tag : `${tag}.numeric`, cell)));
  const body = element("tbody", ...rows.map((cells) => row("td", cells)));
  return element("div.scrolls", element("table", element("thead", row("th", heads)), body));
}

/** @param {number} share */
export function meter(share) {
  const fill = element("div");
  fill.style.width = percent(share);
  return element("div.meter", fill);
}

/** @param {number} value */
export const whole = (value) => Math.round(value).toLocaleString("en");
/** @param {number} share */
export const percent = (share) => `${whole(100 * share)}%`;
/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);
/** @param {string} name Such as "input_tokens". */
export const words = (name) => name.replaceAll("_", " ");
/** @param {string} text */
export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);
/** @param {number} ms */
export const clock = (ms) => new Date(ms).toLocaleTimeString([], { hourCycle: "h23" });
/** @param {number} ms */
export const dayAndTime = (ms) =>
  new Date(ms).toLocaleString([], {
    month: "short",
    day: "numeric",
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
  });
