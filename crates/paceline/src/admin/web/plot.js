// A plot over time. The SVG stretches to its box and the labels are HTML, so it fits any width as is.

import { clock, compact, dayAndTime, element } from "./elements.js";
import { drawnFrom } from "./patch.js";

const HALF_A_DAY_MS = 12 * 3600 * 1000;

/** Longer labels would not fit beside the plot. */
const LONGEST_LABEL = 6;
/** In hundredths of the width, so that a spell of minutes shows in a month. */
const NARROWEST_SHADE = 0.6;

/** Where a time stands, from 0 to 100. @param {number[]} times @param {number} time */
const xOf = (times, time) => (100 * (time - times[0])) / (times[times.length - 1] - times[0] || 1);

/** @param {Plot} spec */
const timeFormat = ({ formatX, times }) => formatX ?? (Date.now() - times[0] > HALF_A_DAY_MS ? dayAndTime : clock);

/** @param {Plot} spec */
export function plot(spec) {
  const { title, times, series, format, top = roundTop(series), limit, hasBars, marked = [] } = spec;
  const xs = times.map((time) => xOf(times, time));
  /** @param {number} value */
  const y = (value) => (100 - 100 * Math.min(value / top, 1)).toFixed(1);

  const canvas = svgElement("svg", {
    viewBox: "0 0 100 100",
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": title,
  });
  const shades = marked.map((ends) => {
    const [left, right] = ends.map((time) => Math.min(Math.max(xOf(times, time), 0), 100));
    return `M${left} 0h${Math.max(right - left, NARROWEST_SHADE)}V100H${left}Z`;
  });
  canvas.append(path("area shade warn", shades.join("")), path("grid", "M0 0H100M0 50H100M0 100H100"));
  for (const { color, values, isFilled } of series) {
    const runs = unbrokenRuns(values).map((run) => run.map(([index, value]) => [xs[index].toFixed(2), y(value)]));
    if (hasBars) {
      const bars = runs.flat().filter(([, height]) => height !== y(0));
      canvas.append(path(`bars ${color}`, bars.map(([x, height]) => `M${x} 100V${height}`).join("")));
      continue;
    }
    // "h0" makes a dot of a lone point.
    canvas.append(path(`line ${color}`, runs.map((run) => `M${run.join("L")}h0`).join("")));
    const areas = runs.map((run) => `M${run[0][0]} 100L${run.join("L")}V100Z`);
    if (isFilled) canvas.append(path(`area ${color}`, areas.join("")));
  }
  if (limit) canvas.append(path("limit", `M0 ${y(limit)}H100`));
  canvas.append(path("cursor", ""));

  const isCutOff = series.some(({ values }) => values.some((value) => Number(value) > top));
  const label = format(top).length > LONGEST_LABEL && top >= 10_000 ? compact : format;
  const marks = [label(top) + (isCutOff ? "+" : ""), label(top / 2), label(0)];
  const [first, last] = [times[0], times[times.length - 1]].map(timeFormat(spec));
  const figure = element(
    "figure",
    element("figcaption", title),
    element("div.legend", ...series.map(({ name, color }) => element(`span.${color}`, name))),
    element("div.y-axis", ...marks.map((mark) => element("span", mark))),
    canvas,
    element("div.x-axis", element("span", first), element("span.moment"), element("span", last)),
  );
  drawnFrom.set(figure, spec);
  return figure;
}

/** Shows the values under the pointer or, with no `clientX`, the series' names. @param {Element} figure @param {number} [clientX] */
function readOut(figure, clientX) {
  const spec = drawnFrom.get(figure);
  const box = figure.querySelector("svg")?.getBoundingClientRect();
  if (!spec || !box) return;
  const xs = spec.times.map((time) => xOf(spec.times, time));
  const distances = xs.map((x) => Math.abs(x - (100 * ((clientX ?? NaN) - box.left)) / box.width));
  const index = distances.indexOf(Math.min(...distances));
  figure.querySelectorAll(".legend span").forEach((entry, place) => {
    const { name, values } = spec.series[place];
    const value = values[index] ?? null;
    entry.textContent = value === null ? name : spec.format(value);
  });
  figure.querySelector(".moment")?.replaceChildren(index < 0 ? "" : timeFormat(spec)(spec.times[index]));
  figure.querySelector(".cursor")?.setAttribute("d", index < 0 ? "" : `M${xs[index]} 0V100`);
}

/** @type {{ figure: Element, clientX: number } | undefined} */
let pointer;
document.addEventListener("pointermove", ({ target, clientX }) => {
  const figure = target instanceof Element ? target.closest("figure") : null;
  if (pointer && pointer.figure !== figure) readOut(pointer.figure);
  pointer = figure ? { figure, clientX } : undefined;
  if (figure) readOut(figure, clientX);
});
document.addEventListener("shown", () => pointer && readOut(pointer.figure, pointer.clientX));

/** A round number above every value, whose half is whole. @param {Series[]} series */
function roundTop(series) {
  const highest = Math.max(2, ...series.flatMap(({ values }) => values.map((value) => value ?? 0)));
  const unit = 10 ** Math.floor(Math.log10(highest));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= highest) ?? 10);
}

/** The indexes and values between the gaps. @param {(number | null)[]} values */
function unbrokenRuns(values) {
  /** @type {[number, number][][]} */
  const runs = [[]];
  values.forEach((value, index) => (value === null ? runs.push([]) : runs[runs.length - 1].push([index, value])));
  return runs.filter((run) => run.length > 0);
}

/** @param {string} classes @param {string} d */
function path(classes, d) {
  return svgElement("path", { class: classes, d });
}

/** @param {"svg" | "path"} name @param {Record<string, string>} attributes */
function svgElement(name, attributes) {
  /** @type {SVGElement} */
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries(attributes).forEach(([key, value]) => node.setAttribute(key, value));
  return node;
}
