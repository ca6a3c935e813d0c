// The overview: how the run stands, what is wrong with it, and its curves, with other runs laid over them.

import * as curves from "./curves.js";
import {
  api, card, chip, count, duration, empty, episodeUrl, h, number, percent, redraw, run, setting, sum, table, tile, url,
  when, words,
} from "./dom.js";
import * as evaluations from "./evaluations.js";

const hidden = new Set();
const held = [];

// A poll brings only the entries that are new, and the parts that have changed.
async function loadRun(place) {
  const before = held[place];
  try {
    const { added, ...changed } = await api("/api/overview", { run: place, held: before?.cursor });
    const grown = Object.entries(added).map(([name, entries]) => [name, before[name].concat(entries)]);
    return (held[place] = { ...before, ...changed, ...Object.fromEntries(grown) });
  } catch (error) {
    if (!(error.names?.length > 1)) throw error;
    return { problem: error.message };
  }
}

export async function load() {
  const { names, differences } = await api("/api/runs");
  if (!(run in names)) await api("/api/overview"); // which says what is wrong
  return { names, differences, runs: await Promise.all(names.map((_, place) => loadRun(place))) };
}

// Beyond the palette, hues are spread evenly, and neighbours differ in lightness too.
const colour = (place, runs) => (runs <= 6 ? `var(--series-${place})`
  : `oklch(${place % 2 ? 0.72 : 0.56} 0.16 ${260 + (360 * place) / runs})`);
const totalSeconds = ({ steps, evals }) => sum([...steps, ...evals].map((entry) => entry.seconds));

function state({ activity, planned_steps, steps }) {
  const step = steps.at(-1)?.step ?? 0;
  const training = planned_steps != null && (step >= planned_steps ? chip("finished", "good")
    : chip(`stopped at step ${step} of ${planned_steps}`, "warm"));
  return activity ? [chip(activity, "busy"), activity === "serving" && training] : training || chip("not running");
}

function added(before, after) {
  const dollars = ({ cost }) => `$${(1000 * cost).toFixed(2)}`;
  return tile("Added to a prompt", count(Math.round(after.first_prompt_tokens - before.first_prompt_tokens), "token"),
    after.cost > 0 ? `${dollars(before)} → ${dollars(after)} per 1,000 episodes`
      : `${number(before.tokens)} → ${number(after.tokens)} tokens an episode`);
}

function tiles(status) {
  const { steps, calls, usage, planned_steps, gain: { before, after } } = status;
  const [latest, learnt] = [steps.at(-1), steps.filter((step) => step.tokens_packed)];
  const [flat, packed] = [sum(learnt.map((step) => step.unpacked)), sum(learnt.map((step) => step.tokens_packed))];
  return h("dl.tiles",
    evaluations.results(status),
    after?.per_episode?.with_additions > 0 && before?.per_episode && added(before.per_episode, after.per_episode),
    latest && tile("Training reward", number(latest.reward), `over ${count(latest.episodes, "episode")}`),
    latest && tile("Steps",
      [number(latest.step), planned_steps >= latest.step && h("span.muted", ` of ${number(planned_steps)}`)],
      `${duration(sum(steps.map((step) => step.seconds)) / steps.length)} each, ` +
        `${duration(totalSeconds(status))} in all`),
    (latest || status.policy_version > 0) &&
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
  return findings.map(({ name, message, evidence, setting, episode_id }) => {
    const skipped = name.match(/^skipped_(.+)/)?.[1];
    return h("section.finding", h("h2", message),
      h("p", evidence, " ", skipped && h("a", { href: url("/episodes", { skipped }) }, "See the episodes"),
        episode_id && h("a", { href: episodeUrl(episode_id) }, "Open it")),
      h("p.advice", withCode(setting)));
  });
}

function picker(runs, differences) {
  const toggle = (place) => () => (hidden.delete(place) || hidden.add(place)) && redraw();
  const [readable, own] = [runs.filter((each) => !each.problem), runs[run].gain?.after];
  const result = ({ gain: { before, after } }) => after && [before && h("span.muted", `${number(before.reward)} → `),
    h("b", number(after.reward)), own && evaluations.differences(after, own).map((text) => [" ", chip(text, "warm")])];
  return card(["Runs", h("small", "with the settings that differ")], table([
    ["Charts", ({ name, place, colour }) => h("button",
      { "aria-label": `${name} in the charts`, "aria-pressed": String(!hidden.has(place)), onclick: toggle(place) },
      h(`i.marks.${hidden.has(place) ? "off" : ""}`, { style: `color:${colour}` }))],
    ["Run", ({ name, place }) =>
      h("a", { href: url("/", { run: place || null }), "aria-current": place === run && "true" }, name), "prose"],
    ["State", state],
    ["Held out", result, "prose"],
    ["Time", (status) => status.steps.length > 0 && duration(totalSeconds(status)), "figure"],
    ...Object.entries(differences).map(([name, values]) => [name, (status) =>
      h("span.clip.value.mono", { title: setting(values[status.name]) }, setting(values[status.name]))]),
  ], readable),
  runs.filter((each) => each.problem)
    .map(({ name, problem }) => h("p.bad", h("b", name, " cannot be read. "), problem)));
}

function tables(status) {
  const { decisions, calls, skips } = status;
  return h("div.tables",
    evaluations.all(status),
    calls.recorded > calls.trainable && card("Calls that are not trained", table([
      ["Reason", ([skipped]) => h("a", { href: url("/episodes", { skipped }) }, words(skipped))],
      ["Calls", ([, amount]) => number(amount), "figure"],
      ["They", ([reason]) => skips[reason], "prose"],
    ], Object.entries(calls.skipped).sort((one, other) => other[1] - one[1]))),
    decisions.length > 0 && card("Decisions on versions", table([
      ["Version", (each) => each.version],
      ["Decision", ({ action }) =>
        chip(words(action), { promoted: "good", rejected: "bad", rolled_back: "bad" }[action])],
      ["Why", (each) => [each.reason, h("small", ` By the ${each.by}, ${when(each.time)}.`)], "prose"],
    ], decisions.toReversed())));
}

function heading(status) {
  const { name, settings, steps } = status;
  const model = settings.model?.replace(/^\/.*\//, ""); // of a folder, only its name
  const method = steps.length > 0 && (settings.improve === "prompt" ? "prompt" : settings.credit);
  return h("div.row", h("h1", name, h("small", [model, method].filter(Boolean).join(" · "))), state(status));
}

export function view({ runs, names, differences }) {
  runs = runs.map((status, place) => ({ ...status, place, name: names[place], colour: colour(place, runs.length) }));
  const own = runs[run].problem ? null : runs[run];
  const isBlank = own && !(own.steps.length || own.traffic.points.length || own.gain.after || own.evaluating);
  return [
    own ? [heading(own), tiles(own), evaluations.progress(own), diagnosis(own)] : h("h1", names[run]),
    runs.length > 1 && picker(runs, differences),
    own && curves.traffic(own),
    curves.steps(runs.filter(({ problem, place }) => !problem && !hidden.has(place)), own, runs.length === 1),
    isBlank && empty("A curve begins with the first reward that is posted, or the first training step. ",
      h("a", { href: url("/episodes") }, "See the episodes")),
    own && tables(own),
  ];
}
