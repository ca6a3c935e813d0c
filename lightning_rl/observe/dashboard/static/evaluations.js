// Evaluations on the overview: the one under way, the main result, and the table of them all.

import { card, chip, count, h, number, setting, table, tile, url } from "./dom.js";

const bounds = (entry) => entry.interval?.map(number).join(" to ");
export const size = ({ tasks, episodes }) => [tasks != null && count(tasks, "task"),
  tasks !== episodes && count(episodes, "episode")].filter(Boolean).join(", ");
const isAlike = (one, other) =>
  one.conditions === other.conditions && !one.stopped_at_max_cost && !other.stopped_at_max_cost;

// How an evaluation's conditions differ from another's, in words.
export function differences(entry, other) {
  if (!entry.setup || !other.setup) return entry.conditions === other.conditions ? [] : ["other conditions"];
  const [own, theirs] = [entry.setup, other.setup];
  const changed = (part) => Object.keys({ ...own[part], ...theirs[part] })
    .filter((name) => JSON.stringify(own[part][name]) !== JSON.stringify(theirs[part][name]));
  return [...changed("checksums").map((name) => (name === "tasks" ? "other tasks" : `another ${name}`)),
    ...changed("settings").map((name) => `${name}: ${setting(own.settings[name] ?? "default")}`)];
}

export function progress({ evaluating, activity }) {
  if (!evaluating) return null;
  const { name, policy_version, tasks, episodes, ended, scored, reward_sum } = evaluating;
  const title = activity === "evaluating" ? `Evaluating version ${policy_version}`
    : `The evaluation of version ${policy_version} was stopped`;
  return card([title, h("small", `on ${count(tasks, "task")}`)],
    h("progress", { max: episodes, value: ended, "aria-label": "Episodes that have ended" }),
    h("p", `${number(ended)} of ${count(episodes, "episode")}`,
      scored > 0 && [", with a mean reward of ", h("b", number(reward_sum / scored)), " so far"], ". ",
      h("a", { href: url("/episodes", { evaluation: name }) }, "See them")));
}

export function results({ gain: { before, after }, other_evals, planned_steps, steps }) {
  const extra = other_evals.at(-1);
  const about = (entry) => `version ${entry.policy_version}, on ${size(entry)}`;
  return [
    after && tile(planned_steps != null || steps.length ? "Held-out reward" : "Evaluated reward",
      [before && h("span.muted", `${number(before.reward)} → `), number(after.reward)], about(after)),
    extra && extra.name !== after.name &&
      tile(`Evaluated${extra.task_file ? ` on ${extra.task_file}` : ""}`, number(extra.reward), about(extra)),
  ];
}

export function all({ evals, other_evals, gain: { after }, best, served_version, policy_version }) {
  if (!after) return null;
  const entries = [...evals, ...other_evals].toReversed();
  const isBest = (entry) => evals.includes(entry) && entry.step === best?.step &&
    entry.conditions === best.conditions && isAlike(entry, after);
  const severalModels = new Set(entries.map((each) => each.model).filter(Boolean)).size > 1;
  const marks = (entry) => [
    policy_version > 0 && entry.policy_version === served_version && chip("served", "busy"),
    isBest(entry) && chip("best", "good"),
    other_evals.includes(entry) && chip("by eval"),
    severalModels && entry.model && chip(entry.model.replace(/^\/.*\//, "")),
    entry.stopped_at_max_cost && chip("stopped at --max-cost", "bad"),
    ...differences(entry, after).map((text) => chip(text, "warm")),
  ];
  const link = (entry, path, name, text) =>
    (entry.name ? h("a", { href: url(path, { [name]: entry.name }) }, text) : text);
  return card("Evaluations", table([
    ["Version", (entry) => h("div.row", entry.policy_version, marks(entry)), "prose"],
    ["Step", (entry) => entry.step, "figure"],
    ["On", (entry) => [link(entry, "/episodes", "evaluation", size(entry)),
      entry.task_file && h("small.clip.short", entry.task_file)]],
    ["Reward", (entry) => link(entry, "/compare", "after", h("b", number(entry.reward))), "figure"],
    ["95% interval", bounds, "figure.extra"],
  ], entries),
  entries.some((entry) => differences(entry, after).length) &&
    h("small", "Orange marks say what was different. Those evaluations are left out of the curve and the gain."),
  entries.some(isBest) && h("small",
    `“Best” scored highest on one half of the held-out tasks, with ${number(best.chosen_by)}. `,
    `On the other half, which had no say in that choice, it has ${number(best.reward)}.`),
  policy_version > 0 && !entries.some((entry) => entry.policy_version === served_version && isAlike(entry, after)) &&
    h("small", `Version ${served_version} is served, and has not been evaluated like this.`));
}
