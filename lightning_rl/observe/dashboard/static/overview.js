// The overview: how the run stands, what is wrong with it, and its curves, with other runs laid over them.

import { chart } from "./charts.js";
import {
  api, card, chip, count, empty, h, number, percent, redraw, run, seconds, sum, table, tile, url, when, words,
} from "./dom.js";

const hidden = new Set();
// Groups without signal never reach the learner, so packing saves nothing on them.
const unpacked = (step) => step.tokens_sent ?? step.tokens_flat;
const colour = (place) => `var(--series-${place % 6})`;
const bounds = (entry) => entry?.interval?.map(number).join(" to ");
const comparable = ({ evals }) => evals.filter((each) => each.conditions === evals.at(-1).conditions);

let held;

// A poll fetches only the entries that are new since the last one.
export async function load() {
  const before = held;
  const data = await api("/api/overview", { held: before?.cursor });
  data.runs.forEach((status, place) => {
    for (const [name, kept] of Object.entries(status.kept)) {
      if (kept) status[name] = [...before.runs[place][name].slice(0, kept), ...status[name]];
    }
  });
  return (held = data);
}

function added(before, after) {
  const dollars = ({ cost }) => `$${(1000 * cost).toFixed(2)}`;
  return tile("Added to a prompt", count(Math.round(after.first_prompt_tokens - before.first_prompt_tokens), "token"),
    after.cost > 0 ? `${dollars(before)} → ${dollars(after)} per 1,000 episodes`
      : `${number(before.tokens)} → ${number(after.tokens)} tokens an episode`);
}

function tiles(status) {
  const { steps, calls, usage, settings } = status;
  const [evals, latest] = [comparable(status), steps.at(-1)];
  // Behind a gate, the latest evaluation may be of a version that was never served.
  const served = evals.findLast((each) => each.policy_version === status.served_version) ?? evals.at(-1);
  const bounded = !settings.learn && settings.steps >= latest?.step;
  const learnt = steps.filter((step) => step.tokens_packed);
  const [flat, packed] = [sum(learnt.map(unpacked)), sum(learnt.map((step) => step.tokens_packed))];
  return h("dl.tiles",
    evals.length > 0 && tile("Held-out reward",
      [evals.length > 1 && h("span.muted", `${number(evals[0].reward)} → `), number(served.reward)],
      `on ${count(served.episodes, "task")}, at step ${served.step}`),
    served?.per_episode?.with_additions > 0 && evals[0].per_episode && added(evals[0].per_episode, served.per_episode),
    latest && tile("Training reward", number(latest.reward), `over ${count(latest.episodes, "episode")}`),
    latest && tile("Steps", [latest.step, bounded && h("span.muted", ` of ${settings.steps}`)],
      `${seconds(sum(steps.map((step) => step.seconds)) / steps.length)} each`),
    tile("Policy version", status.policy_version, `version ${status.served_version} is served`),
    tile("Calls", number(calls.recorded), `${number(calls.trainable)} trainable`),
    flat > 0 ? tile("Saved by packing", percent(1 - packed / flat), `${number(flat - packed)} tokens`)
      : tile("Tokens", number(usage.input_tokens + usage.output_tokens),
        `${number(usage.output_tokens)} of them sampled`),
    usage.cost > 0 && tile("Hosted cost", `$${usage.cost.toFixed(2)}`, "at list prices"));
}

// Flags, settings and commands are set apart from the words around them.
const withCode = (text) => text.split(/(--[a-z-]+|`.+?`|\b[a-z]+[._][a-z_]+)/)
  .map((part, place) => (place % 2 ? h("code.mono", part.replaceAll("`", "")) : part));

function diagnosis({ findings, steps }) {
  if (!findings.length) return steps.length > 0 &&
    h("p.healthy", h("b", "✓ No findings. "), "The latest steps pass every check.");
  return findings.map(({ name, message, evidence, setting }) => {
    const skipped = name.match(/^skipped_(.+)/)?.[1];
    return h("section.finding", h("h2", message),
      h("p", evidence, " ", skipped && h("a", { href: url("/episodes", { skipped }) }, "See the episodes")),
      h("p.advice", withCode(setting)));
  });
}

function charts(runs, names) {
  const shown = runs.map((status, place) => ({ status, place })).filter(({ place }) => !hidden.has(place));
  const last = Math.max(0, ...shown.map(({ status }) => status.steps.at(-1)?.step ?? 0));
  const series = (label, entries, value, kind = "line", alone = 0) => shown.map(({ status, place }) => ({
    name: runs.length > 1 ? `${names[place]} ${label}` : label,
    colour: colour(runs.length > 1 ? place : alone),
    kind,
    points: entries(status).map((entry) => ({ step: entry.step, ...value(entry) })),
  }));
  const simple = (title, note, value, options) =>
    chart(title, series("", (status) => status.steps, (step) => ({ value: value(step) })), { note, last, ...options });
  const reward = ({ reward, interval }) => ({ value: reward, interval });
  const stacked = (title, parts, options) => chart(title, parts.map(([name, value], place) => ({
    name, colour: `var(--part-${place})`, kind: "bars",
    points: runs[run].steps.map((step) =>
      ({ step: step.step, value: value(step), base: sum(parts.slice(0, place).map(([, below]) => below(step))) })),
  })), { last: runs[run].steps.at(-1)?.step, note: runs.length > 1 && names[run], ...options });
  const trainsWeights = shown.some(({ status }) => status.settings.improve !== "prompt");
  const toggle = (place) => () => (hidden.delete(place) || hidden.add(place)) && redraw();
  return [
    runs.length > 1 && h("div.row", { role: "group", "aria-label": "Runs in the charts" }, names.map((name, place) =>
      h("button", { "aria-pressed": String(!hidden.has(place)), onclick: toggle(place) },
        h("i.marks", { style: `color:${colour(place)}` }), name))),
    h("div.charts",
      chart("Reward", [...series("training", (status) => status.steps, reward),
        ...series("held-out", comparable, reward, "marks", 1)],
        { note: "by step, with 95% intervals", range: [], last }),
      shown.some(({ status }) => status.steps.some((step) => step.prompt?.examples)) &&
        simple("Solved examples", "that a call's are chosen from", (step) => step.prompt?.examples),
      trainsWeights && simple("Groups with signal", "their rewards differ",
        (step) => step.groups_with_signal / step.groups, { format: percent, range: [0, 1] }),
      shown.some(({ status }) => status.steps.some((step) => step.guided)) &&
        simple("Guided", "of the episodes", (step) => step.guided / (step.guided + step.episodes),
          { format: percent, range: [0, 1] }),
      trainsWeights && simple("Entropy", "nats per token", (step) => step.entropy),
      trainsWeights && simple("Reply length", "tokens per call",
        (step) => step.reply_tokens ?? step.tokens_sampled / step.calls.recorded),
      trainsWeights && simple("Log-probability gap", "engine against learner", (step) => step.logprob_gap),
      stacked("Time", [["episodes", (step) => step.seconds - step.learner_seconds],
        ["learner", (step) => step.learner_seconds]],
        { format: (value) => `${number(value)} s` }),
      trainsWeights && simple("Saved by packing", "of the learner's tokens",
        (step) => step.tokens_packed ? 1 - step.tokens_packed / unpacked(step) : null,
        { format: percent, range: [0, 1] })),
  ];
}

function tables(status, skips) {
  const { evals, decisions, calls, best } = status;
  const marks = (entry) => [" ", entry.policy_version === status.served_version && chip("served", "busy"),
    " ", entry.policy_version === best?.policy_version && chip("best", "good"),
    entry.conditions !== evals.at(-1).conditions && chip("other conditions")];
  return h("div.tables",
    evals.length > 0 && card("Evaluated versions", table([
      ["Version", (entry) => [entry.policy_version, marks(entry)]],
      ["Step", (entry) => h("a", { href: url("/episodes", { step: entry.step, phase: "eval" }) }, entry.step),
        "figure"],
      ["Held-out reward", (entry) => h("b", number(entry.reward)), "figure"],
      ["95% interval", bounds, "figure"],
    ], evals.toReversed())),
    calls.recorded > calls.trainable && card("Calls that are not trained", table([
      ["Reason", ([skipped]) => h("a", { href: url("/episodes", { skipped }) }, words(skipped))],
      ["Calls", ([, amount]) => number(amount), "figure"],
      ["They", ([reason]) => skips[reason], "prose"],
    ], Object.entries(calls.skipped).sort((one, other) => other[1] - one[1]))),
    decisions.length > 0 && card("The gate's decisions", table([
      ["Version", (each) => each.version],
      ["Decision", ({ action }) =>
        chip(words(action), { promoted: "good", rejected: "bad", rolled_back: "bad" }[action])],
      ["Why", (each) => [each.reason, h("small", ` By the ${each.by}, ${when(each.time)}.`)], "prose"],
    ], decisions.toReversed())));
}

export function view({ runs, names, skips }) {
  const status = runs[run];
  const model = status.settings.model?.replace(/^\/.*\//, ""); // of a folder, only its name
  const trained = runs.some(({ steps, evals }) => steps.length + evals.length);
  return [
    h("h1", names[run], h("small", model, status.steps.length > 0 &&
      ` · ${status.settings.improve === "prompt" ? "prompt" : status.settings.credit}`)),
    tiles(status),
    diagnosis(status),
    trained ? charts(runs, names)
      : empty("The curves begin with the first training step. ",
        h("a", { href: url("/episodes") }, "See the episodes")),
    tables(status, skips),
  ];
}
