// Charts over steps. The marks are SVG stretched to the box and the labels are HTML, so a chart fits any width.

import { h, number, redraw, url } from "./dom.js";

let cursor = null; // the step that is being pointed at, in every chart at once

function ticks(low, high, wanted, least = 0) {
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999));
  const [first, last] = [Math.floor(low / gap + 1e-9), Math.ceil(high / gap - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, place) => (first + place) * gap);
}

function point(step) {
  if (step === cursor) return;
  cursor = step;
  redraw();
}

// A series is {name, colour, kind, points}, where kind is "line", "marks" or "bars", and a point is
// {step, value, interval?, base?}. A bar begins at its base.
export function chart(title, series, { note, format = number, range = [0, 0], last }) {
  series = series.map((each) => ({ ...each, points: each.points.filter(({ value }) => Number.isFinite(value)) }));
  const points = series.flatMap((each) => each.points);
  const heading = h("h2", title, h("small", note));
  if (!points.length) return h("section.card.chart", heading, h("p.empty", "Not measured in this run."));

  const heights = [...range, ...points.flatMap(({ value, interval, base = 0 }) => [base + value, ...(interval ?? [])])];
  const [low, high] = [Math.min, Math.max].map((pick) => heights.reduce((one, other) => pick(one, other)));
  const levels = ticks(low, high - low > 1e-9 * Math.abs(low) ? high : low + Math.max(1, Math.abs(low)), 4);
  const steps = [...new Set(points.map(({ step }) => step))].sort((one, other) => one - other);
  const first = Math.min(steps[0], 1);
  const x = (step) => (100 * (step - first + 0.5)) / (last - first + 1);
  const y = (value) => (100 * (levels.at(-1) - value)) / (levels.at(-1) - levels[0]);
  const at = (step, value) => `${x(step).toFixed(2)},${y(value).toFixed(2)}`;
  const path = (kind, colour, parts) =>
    h(`path.${kind}`, { d: parts.join(""), style: colour ? `color:${colour}` : "" });
  const line = (corners) => corners.map((corner, place) => (place ? "L" : "M") + corner);

  function marks({ kind, colour, points }) {
    const bounded = points.filter(({ interval }) => interval);
    const [lows, highs] = [0, 1].map((side) => bounded.map(({ step, interval }) => at(step, interval[side])));
    const dots = (some) => some.map(({ step, value }) => `M${at(step, value)}h0`);
    if (kind === "bars")
      return path("bars", colour, points.flatMap(({ step, value, base }) =>
        line([at(step - 0.4, base), at(step - 0.4, base + value), at(step + 0.4, base + value),
          at(step + 0.4, base)])));
    const curve = line(points.map(({ step, value }) => at(step, value)));
    if (kind === "marks")
      return [path("dashed", colour, curve),
        path("whiskers", colour, lows.map((end, place) => `M${end}L${highs[place]}`)),
        path("dots", colour, dots(points))];
    return [path("band", colour, line([...lows, ...highs.reverse()])), path("line", colour, curve),
      path("dots.small", colour, dots(points.filter(({ step }) => step === cursor || points.length === 1)))];
  }

  function key({ name, kind, colour, points }) {
    const shown = points.findLast(({ step }) => step <= (cursor ?? last));
    return points.length > 0 &&
      h("span", h(`i.${kind}`, { style: `color:${colour}` }), name, " ", h("b", shown ? format(shown.value) : "–"),
      shown?.interval && h("small", ` ${shown.interval.map(format).join(" to ")}`));
  }

  const pointed = cursor !== null && cursor >= first && cursor <= last;
  const open = () => cursor !== null && location.assign(url("/episodes", { step: cursor }));
  const plot = {
    tabindex: 0,
    role: "group",
    "aria-label": `${title} by step. The arrow keys choose a step, and Enter opens its episodes.`,
    onclick: (event) => event.pointerType !== "touch" && open(),
    onblur: () => point(null),
    onmouseleave: () => point(null),
    onmousemove({ currentTarget, clientX }) {
      const box = currentTarget.getBoundingClientRect();
      const distance = (step) => Math.abs(box.left + (x(step) * box.width) / 100 - clientX);
      point(steps.reduce((best, step) => (distance(step) < distance(best) ? step : best)));
    },
    onkeydown(event) {
      if (event.key === "Enter") return open();
      const place = steps.includes(cursor) ? steps.indexOf(cursor) : steps.length;
      const to = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: steps.length }[event.key];
      if (to === undefined) return;
      event.preventDefault();
      point(steps[Math.max(0, Math.min(to, steps.length - 1))]);
    },
  };
  return h("section.card.chart", heading,
    h("p.legend", series.map(key)),
    h("div.plot", plot,
      h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
        path("grid", null, levels.map((level) => `M0,${y(level)}H100`)), series.map(marks),
        pointed && path("cursor", null, [`M${x(cursor)},0V100`])),
      levels.map((level) => h("span.y", { style: `top:${y(level)}%` }, format(level))),
      ticks(0, last || 1, 6, 1).filter((step) => step >= first && step <= last)
        .map((step) => h("span.x", { style: `left:${x(step)}%` }, number(step))),
      pointed && h("span.x.pointed", { style: `left:${x(cursor)}%` }, `step ${cursor}`)));
}
