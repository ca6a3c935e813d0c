// The overview's charts: live rewards by time, and the figures of steps, with other runs laid over them.

import { byStep, byTime, chart } from "./charts.js";
import { count, h, number, percent, sum } from "./dom.js";

const SHARE = { format: percent, range: [0, 1] };

export function traffic({ traffic: { points, is_sample } }) {
  if (!points.length) return null;
  const episodes = count(sum(points.map((each) => each.episodes)), "scored episode");
  return h("div.charts", chart("Live reward",
    [{ name: "mean", colour: "var(--series-0)", kind: "line",
      points: points.map(({ time, reward, interval, before }) => ({ at: time, value: reward, interval, before })) }],
    { note: `by time, over ${is_sample ? "a sample of " : ""}${episodes}`, range: [],
      axis: byTime(points[0].time, points.at(-1).time) }));
}

const heldOut = ({ evals, gain }) => evals.filter((each) => each.conditions === gain.after.conditions);

// `shown` are the runs in the charts, and `own` is the chosen one.
export function steps(shown, own, isAlone) {
  shown = shown.filter((status) => status.steps.length);
  const axis = byStep(Math.max(...shown.map((status) => status.steps.at(-1).step)));
  const series = (label, entries, value, kind = "line") => shown.map((status) => ({
    name: isAlone ? label : `${status.name} ${label}`,
    colour: isAlone && kind === "marks" ? "var(--series-1)" : status.colour,
    kind,
    points: entries(status).map((entry) => ({ at: entry.step, ...value(entry) })),
  }));
  const simple = (title, note, value, options) =>
    chart(title, series("", (status) => status.steps, (step) => ({ value: value(step) })), { note, axis, ...options });
  const reward = ({ reward, interval }) => ({ value: reward, interval });
  const stacked = (title, parts, options) => chart(title, parts.map(([name, value], place) => ({
    name, colour: `var(--part-${place})`, kind: "bars",
    points: own.steps.map((step) =>
      ({ at: step.step, value: value(step), base: sum(parts.slice(0, place).map(([, below]) => below(step))) })),
  })), { axis: byStep(own.steps.at(-1)?.step), note: !isAlone && own.name, ...options });
  const has = (value) => shown.some((status) => status.steps.some(value));
  const trainsWeights = shown.some(({ settings }) => settings.improve !== "prompt");
  return shown.length > 0 && h("div.charts",
    chart("Reward",
      [...series("training", (status) => status.steps, reward), ...series("held-out", heldOut, reward, "marks")],
      { note: "by step, with 95% intervals", range: [], axis }),
    has((step) => step.prompt?.examples) &&
      simple("Solved examples", "that a call's are chosen from", (step) => step.prompt?.examples),
    trainsWeights &&
      simple("Groups with signal", "their rewards differ", (step) => step.groups_with_signal / step.groups, SHARE),
    has((step) => step.guided) &&
      simple("Guided", "of the episodes", (step) => step.guided / (step.guided + step.episodes), SHARE),
    trainsWeights && [
      simple("Entropy", "nats per token", (step) => step.entropy),
      simple("Reply length", "tokens per call", (step) => step.reply_tokens),
      simple("Log-probability gap", "engine against learner", (step) => step.logprob_gap)],
    own && stacked("Time",
      [["episodes", (step) => step.seconds - step.learner_seconds], ["learner", (step) => step.learner_seconds]],
      { format: (value) => `${number(value)} s` }),
    trainsWeights && simple("Saved by packing", "of the learner's tokens",
      (step) => (step.tokens_packed ? 1 - step.tokens_packed / step.unpacked : null), SHARE));
}
