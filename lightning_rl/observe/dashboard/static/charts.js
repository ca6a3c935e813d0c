// Charts over steps or over time. The marks are SVG stretched to the box and the labels are HTML, so a chart fits any
// width.

import { h, number, redraw, url, when } from "./dom.js";

let cursor = {}; // the `at` that is being pointed at, in every chart with that `axis` at once

function ticks(low, high, wanted, least = 0) {
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999));
  const [first, last] = [Math.floor(low / gap + 1e-9), Math.ceil(high / gap - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, place) => (first + place) * gap);
}

function point(axis, at) {
  if (axis === cursor.axis && at === cursor.at) return;
  cursor = { axis, at };
  redraw();
}

// An axis gives its `ends` for the places of some points, its ticks and their labels, and a point's episodes.
export const byStep = (last) => ({
  name: "step",
  ends: ([first]) => [Math.min(first, 1) - 0.5, last + 0.5],
  ticks: () => ticks(0, last || 1, 5, 1),
  label: number,
  title: (step) => `step ${step}`,
  link: ({ at }) => url("/episodes", { step: at }),
});

export function byTime(first, last) {
  const margin = (last - first) / 40 || 1;
  const clock = (time) => (last - first > 86400 ? when(time) : new Date(1000 * time).toLocaleTimeString("en-GB"));
  return {
    name: "time",
    ends: () => [first - margin, last + margin],
    ticks: () => (last - first > 3 ? [1, 4, 7] : [4]).map((eighths) => first + ((last - first) * eighths) / 8),
    label: clock,
    title: clock,
    link: ({ before }) => url("/episodes", { phase: "live", before }),
  };
}

// A series is {name, colour, kind, points}, where kind is "line", "marks" or "bars", and a point is
// {at, value, interval?, base?}. A bar begins at its base. Without a point there is no chart.
export function chart(title, series, { note, format = number, range = [0, 0], axis }) {
  series = series.map((each) => ({ ...each, points: each.points.filter(({ value }) => Number.isFinite(value)) }))
    .filter((each) => each.points.length);
  const points = series.flatMap((each) => each.points);
  if (!points.length) return null;

  const heights = [...range, ...points.flatMap(({ value, interval, base = 0 }) => [base + value, ...(interval ?? [])])];
  const [low, high] = [Math.min, Math.max].map((pick) => heights.reduce((one, other) => pick(one, other)));
  const levels = ticks(low, high - low > 1e-9 * Math.abs(low) ? high : low + Math.max(1, Math.abs(low)), 4);
  const places = [...new Set(points.map(({ at }) => at))].sort((one, other) => one - other);
  const [left, right] = axis.ends(places);
  const chosen = cursor.axis === axis.name ? cursor.at : null;
  const x = (at) => (100 * (at - left)) / (right - left);
  const y = (value) => (100 * (levels.at(-1) - value)) / (levels.at(-1) - levels[0]);
  const corner = (at, value) => `${x(at).toFixed(2)},${y(value).toFixed(2)}`;
  const path = (kind, colour, parts) =>
    h(`path.${kind}`, { d: parts.join(""), style: colour ? `color:${colour}` : "" });
  const line = (corners) => corners.map((each, place) => (place ? "L" : "M") + each);

  function marks({ kind, colour, points }) {
    const bounded = points.filter(({ interval }) => interval);
    const [lows, highs] = [0, 1].map((side) => bounded.map(({ at, interval }) => corner(at, interval[side])));
    const dots = (some) => some.map(({ at, value }) => `M${corner(at, value)}h0`);
    if (kind === "bars")
      return path("bars", colour, points.flatMap(({ at, value, base }) =>
        line([corner(at - 0.4, base), corner(at - 0.4, base + value), corner(at + 0.4, base + value),
          corner(at + 0.4, base)])));
    const curve = line(points.map(({ at, value }) => corner(at, value)));
    if (kind === "marks")
      return [path("dashed", colour, curve),
        path("whiskers", colour, lows.map((end, place) => `M${end}L${highs[place]}`)),
        path("dots", colour, dots(points))];
    return [path("band", colour, line([...lows, ...highs.reverse()])), path("line", colour, curve),
      path("dots.small", colour, dots(points.filter(({ at }) => at === chosen || points.length === 1)))];
  }

  // The chosen place's own value, or none. Until one is chosen, the latest, which says so if it is an old one.
  function key({ name, kind, colour, points }) {
    const shown = chosen === null ? points.at(-1) : points.findLast(({ at }) => at === chosen);
    return h("span", h(`i.${kind}`, { style: `color:${colour}` }), name, " ",
      h("b", shown ? format(shown.value) : "–"),
      shown?.interval && h("small", ` ${shown.interval.map(format).join(" to ")}`),
      chosen === null && axis.name === "step" && shown.at + 1 < right && h("small", ` at ${axis.title(shown.at)}`));
  }

  const isShown = (at) => at !== null && at >= left && at <= right;
  const open = () => places.includes(chosen) && location.assign(axis.link(points.find(({ at }) => at === chosen)));
  const plot = {
    tabindex: 0,
    role: "group",
    "aria-label": `${title} by ${axis.name}. The arrow keys choose a point, and Enter opens its episodes.`,
    onclick: (event) => event.pointerType !== "touch" && open(),
    onblur: () => point(),
    onmouseleave: () => point(),
    onmousemove({ currentTarget, clientX }) {
      const box = currentTarget.getBoundingClientRect();
      const distance = (at) => Math.abs(box.left + (x(at) * box.width) / 100 - clientX);
      point(axis.name, places.reduce((best, at) => (distance(at) < distance(best) ? at : best)));
    },
    onkeydown(event) {
      if (event.key === "Enter") return open();
      const place = places.includes(chosen) ? places.indexOf(chosen) : places.length;
      const to = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: places.length }[event.key];
      if (to === undefined) return;
      event.preventDefault();
      point(axis.name, places[Math.max(0, Math.min(to, places.length - 1))]);
    },
  };
  return h("section.card.chart", h("h2", title, h("small", note)),
    h("p.legend", series.map(key)),
    h("div.plot", plot,
      h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
        path("grid", null, levels.map((level) => `M0,${y(level)}H100`)), series.map(marks),
        isShown(chosen) && path("cursor", null, [`M${x(chosen)},0V100`])),
      levels.map((level) => h("span.y", { style: `top:${y(level)}%` }, format(level))),
      axis.ticks().filter(isShown).map((at) => h("span.x", { style: `left:${x(at)}%` }, axis.label(at))),
      isShown(chosen) &&
        h("span.x.pointed", { style: `left:${x(chosen)}%;translate:-${x(chosen)}%` }, axis.title(chosen))));
}
