// A line chart that stretches to its card. Labels are HTML, so that they keep their size.

import { h } from "./parts.js";

const clock = (moment) => new Date(moment).toLocaleTimeString("en", { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

export function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 3, 4, 6, 8, 10].map((step) => step * unit).find((top) => top >= value);
}

// `series` maps each field of a point to its label.
export function chart(title, points, series, format, topFor = roundUp) {
  const fields = Object.keys(series);
  const top = topFor(Math.max(...points.flatMap((point) => fields.map((field) => point[field]))));
  const last = Math.max(points.length - 1, 1);
  const lines = fields.map((field) => {
    const path = `M${points.map((point, nth) => `${(100 * nth) / last},${100 - (100 * point[field]) / top}`).join("L")}`;
    return [h(`path.area.${field}`, { d: `${path}V100H0Z` }), h(`path.line.${field}`, { d: path })];
  });

  const legend = h("div.legend");
  const read = (point, withTime) =>
    legend.replaceChildren(
      withTime ? h("span", {}, clock(point.at)) : "",
      ...fields.map((field) => h(`span.key.${field}`, {}, series[field], " ", h("b", {}, format(point[field])))),
    );
  const onpointermove = ({ currentTarget, clientX }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    read(points[Math.round(((clientX - left) / width) * last)] ?? points.at(-1), true);
  };
  const onpointerleave = () => read(points.at(-1));
  onpointerleave();

  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title };
  return h(
    "section.card.chart",
    {},
    h("div.spread", {}, h("h2", {}, title), legend),
    h(
      "div.plot",
      {},
      h("div.y", {}, [top, top / 2, 0].map((value) => h("span", {}, format(value)))),
      h("svg", { ...frame, onpointermove, onpointerleave }, h("path.grid", { d: "M0,0H100M0,50H100M0,100H100" }), lines),
      h("div.x", {}, [0, 0.5, 1].map((share) => h("span", {}, clock(points[Math.round(share * (points.length - 1))].at)))),
    ),
  );
}
