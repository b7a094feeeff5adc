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

/** What the gateway or the command has put in the page. */
export const pageData = () => JSON.parse(document.getElementById("data")?.textContent ?? "");

/** @param {string} title @param {Child} aside @param {Child[]} children */
export function card(title, aside, ...children) {
  const section = element("section.card", element("div.heading", element("h2", title), aside), ...children);
  section.dataset.key = title;
  return section;
}

/** @param {string[]} heads @param {Child[][]} rows @param {number} firstNumeric A column's index. */
export function table(heads, rows, firstNumeric) {
  /** @param {string} tag @param {Child} content @param {number} index */
  const cell = (tag, content, index) => {
    const node = element(index < firstNumeric ? tag : `${tag}.numeric`, content);
    // On a phone each row is a block, in which every cell shows its own heading.
    node.dataset.heading = heads[index];
    return node;
  };
  /** @param {string} tag @param {Child[]} cells */
  const row = (tag, cells) => element("tr", ...cells.map((content, index) => cell(tag, content, index)));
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
/** @param {number} value */
export const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
/** @param {number} value */
export const seconds = (value) => (value < 120 ? `${Number(value.toFixed(1))} s` : `${whole(value / 60)} min`);
/** To the cent, or to two figures. @param {number} amount */
export const dollars = (amount) =>
  amount.toLocaleString("en", {
    style: "currency",
    currency: "USD",
    maximumSignificantDigits: amount > 0 && amount < 0.1 ? 2 : undefined,
  });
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
