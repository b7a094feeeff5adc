// A report that a command has laid out as cards of text, tables and plots.

import { card, element, pageData, percent, seconds, table, whole } from "./elements.js";
import { show } from "./patch.js";
import { plot } from "./plot.js";

/** @type {Record<Unit, (value: number) => string>} */
const FORMATS = { count: whole, share: percent, seconds };

/** @param {SheetPlot} spec */
function sheetPlot({ title, xs, x_unit, series, unit, top, limit }) {
  const scale = { top: top ?? undefined, limit: limit ?? undefined, format: FORMATS[unit], formatX: FORMATS[x_unit] };
  return xs.length > 0 && plot({ title, times: xs, series, ...scale });
}

/** @param {Block} block */
function sheetBlock({ kind, content }) {
  if (kind === "verdict") return element(`p.verdict.${content.tone}`, content.text);
  if (kind === "list") return element("ul", ...content.map((line) => element("li", line)));
  if (kind === "table") return table(content.heads, content.rows, content.first_numeric);
  return element("div.plots", ...content.map(sheetPlot));
}

/** @type {Sheet} */
const sheet = pageData();
document.title = sheet.title;
show("state", [element("span.muted", sheet.subject)]);
show(
  "panels",
  sheet.cards.map(([heading, blocks]) => card(heading, null, ...blocks.map(sheetBlock))),
);
