// A line chart that stretches to its card. Labels are HTML, so that they keep their size.

import { h, utc } from "./parts.js";
import { patch } from "./patch.js";

const HOUR = 3_600_000;
const pointedAt = new Map(); // how far along each chart the pointer is, from 0 to 1

export function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 3, 4, 6, 8, 10].map((step) => step * unit).find((top) => top >= value);
}

function ticks(points) {
  const [first, last] = [points[0], points.at(-1)].map(({ at }) => new Date(at));
  const date = last - first > 2 * HOUR || first.getUTCDate() !== last.getUTCDate() ? { month: "short", day: "numeric" } : {};
  const year = first.getUTCFullYear() === last.getUTCFullYear() ? undefined : "numeric";
  const parts = { year, ...date, hour: "2-digit", minute: "2-digit", hourCycle: "h23", timeZone: "UTC", timeZoneName: "short" };
  const middle = new Date(points[points.length >> 1].at);
  return [first, middle, last].map((moment) => h("span", {}, moment.toLocaleString("en", parts)));
}

// `series` maps each field of a point to its label. The last point is the present.
export function chart(title, points, series, format, topFor = roundUp) {
  const fields = Object.keys(series);
  const top = topFor(Math.max(...points.flatMap((point) => fields.map((field) => point[field]))));
  const last = Math.max(points.length - 1, 1);
  const lines = fields.map((field) => {
    const path = `M${points.map((point, nth) => `${(100 * nth) / last},${100 - (100 * point[field]) / top}`).join("L")}`;
    return [h(`path.area.${field}`, { d: `${path}V100H0Z` }), h(`path.line.${field}`, { d: path })];
  });

  const reading = () => {
    const point = points[Math.round(pointedAt.get(title) * last)];
    const values = fields.map((field) => h(`span.key.${field}`, {}, `${series[field]} `, h("b", {}, format((point ?? points.at(-1))[field]))));
    return [h("span", {}, point ? utc(point.at) : "now"), ...values];
  };
  const onpointermove = ({ type, currentTarget, clientX }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    pointedAt.set(title, type === "pointerleave" ? NaN : (clientX - left) / width);
    patch(currentTarget.closest(".chart").querySelector(".legend"), reading());
  };

  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title };
  return h(
    "section.card.chart",
    {},
    h("div.spread", {}, h("h2", {}, title), h("div.legend", {}, reading())),
    h(
      "div.plot",
      {},
      h("div.y", {}, [top, top / 2, 0].map((value) => h("span", {}, format(value)))),
      h("svg", { ...frame, onpointermove, onpointerleave: onpointermove }, h("path.grid", { d: "M0,0H100M0,50H100M0,100H100" }), lines),
      h("div.x", {}, ticks(points)),
    ),
  );
}
