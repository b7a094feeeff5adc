// A plot over time. The SVG stretches to its box and the labels are HTML, so it fits any width as is.

import { clock, dayAndTime, element } from "./elements.js";

const HALF_A_DAY_MS = 12 * 3600 * 1000;

/** @param {Plot} spec */
export function plot({ title, times, series, format, formatX, top = roundTop(series), limit, hasBars }) {
  const [first, last] = [times[0], times[times.length - 1]];
  const when = formatX ?? (last - first > HALF_A_DAY_MS ? dayAndTime : clock);
  const xs = times.map((time) => (100 * (time - first)) / (last - first || 1));
  /** @param {number} value */
  const y = (value) => (100 - 100 * Math.min(value / top, 1)).toFixed(1);

  const cursor = path("cursor", "");
  const canvas = svgElement("svg", {
    viewBox: "0 0 100 100",
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": title,
  });
  canvas.append(path("grid", "M0 0H100M0 50H100M0 100H100"));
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
  canvas.append(cursor);

  const [legend, moment] = [element("div.legend"), element("span")];
  /** @param {number} [index] The step under the pointer. */
  const read = (index) => {
    const entries = series.map(({ name, color, values }) => {
      const value = index === undefined ? null : values[index];
      return element(`span.${color}`, value === null ? name : format(value));
    });
    legend.replaceChildren(...entries);
    moment.textContent = index === undefined ? "" : when(times[index]);
    cursor.setAttribute("d", index === undefined ? "" : `M${xs[index]} 0V100`);
  };
  read();
  canvas.addEventListener("pointerleave", () => read());
  canvas.addEventListener("pointermove", (event) => {
    const box = canvas.getBoundingClientRect();
    const distances = xs.map((x) => Math.abs(x - (100 * (event.clientX - box.left)) / box.width));
    read(distances.indexOf(Math.min(...distances)));
  });

  const isCutOff = series.some(({ values }) => values.some((value) => Number(value) > top));
  const marks = [format(top) + (isCutOff ? "+" : ""), format(top / 2), format(0)];
  return element(
    "figure",
    element("figcaption", title),
    legend,
    element("div.y-axis", ...marks.map((mark) => element("span", mark))),
    canvas,
    element("div.x-axis", element("span", when(first)), moment, element("span", when(last))),
  );
}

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
