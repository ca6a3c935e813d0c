// Comparisons: a group with its branches, one task before and after training, and the held-out tasks that changed.

import { call, prompt } from "./conversation.js";
import {
  api, card, chip, count, empty, episodeUrl, h, number, params, signed, statusChip, sum, table, tile, tone, url,
} from "./dom.js";

export const load = () => api("/api/compare", Object.fromEntries(params));

const short = (id) => (/^[0-9a-f]{16,}$/.test(id) ? id.slice(0, 8) : id);
const label = (episode) => `${episode.parent_id ? "Branch" : "Episode"} ${short(episode.id)}`;

// The opening messages that every episode has are shown once.
function opening(episodes) {
  const [first = [], ...others] = episodes.filter((each) => each.calls.length).map((each) => each.calls[0].messages);
  const differs = first.findIndex((one, place) =>
    others.some((other) => JSON.stringify(other[place]) !== JSON.stringify(one)));
  return differs < 0 ? first : first.slice(0, differs);
}

function columns(episodes, shared) {
  const named = new Set(episodes.flatMap(({ calls }) => calls.map(({ agent }) => agent))).size > 1;
  return h("div.columns", episodes.map((episode) => {
    const own = episode.calls.filter((each) => each.skipped !== "replayed");
    const [replayed, more] = [episode.calls.length - own.length, episode.recorded - episode.calls.length];
    return h("section.card", { "aria-current": episode.id === params.get("episode") && "true" },
      h("div.row", h("h2", h("a.stop", { href: episodeUrl(episode.id) }, label(episode))),
        episode.status !== "completed" && statusChip(episode),
        h("span.gap"), h("small", "reward"), h("b.score", number(episode.reward))),
      replayed > 0 && h("p.muted", `${count(replayed, "call")} replayed from ${short(episode.parent_id)}`),
      own.map((each) =>
        call(each, { brief: true, named, messages: each.messages.slice(each.place ? 0 : shared.length) })),
      more > 0 && h("p", h("a", { href: episodeUrl(episode.id) }, `and ${count(more, "more call")}`)),
      episode.answer && h("div.message", h("span.role", "answer"), h("div.text.mono", episode.answer)));
  }));
}

// A row for each episode and a cell for each of its own calls. A branch hangs from the call that it sampled anew.
function tree(episodes) {
  const children = Map.groupBy(episodes,
    ({ parent_id }) => (episodes.some(({ id }) => id === parent_id) ? parent_id : null));
  const descend = (id) => (children.get(id) ?? []).toSorted((one, other) => other.branch_point - one.branch_point)
    .flatMap((each) => [each, ...descend(each.id)]);
  const order = descend(null);
  const rows = order.map((episode, row) => {
    const [from, parent] = [episode.branch_point ?? 0, order.findIndex(({ id }) => id === episode.parent_id)];
    return h("a.twig", { href: episodeUrl(episode.id) }, h("span.clip", label(episode)), h("b", number(episode.reward)),
      h("span.cells", { style: `--from:${Math.min(from, episode.advantages.length)};--rise:${row - parent}` },
        parent >= 0 && h("i"),
        episode.advantages.slice(from).map((advantage, place) =>
          h(`span.chip.${tone(advantage)}`, { title: `Call ${from + place}` },
            advantage == null ? "·" : signed(Number(advantage.toFixed(2))))),
        episode.diverged && h("small", "diverged")));
  });
  return [order, card(["Branches", h("small", "each episode's reward, then the advantage of each of its own calls")],
    h("div.scroll", rows))];
}

function group(episodes, shared) {
  const [order, drawn] = episodes.some((each) => each.parent_id) ? tree(episodes)
    : [episodes.toSorted((one, other) => (other.reward ?? -Infinity) - (one.reward ?? -Infinity))];
  return [drawn, columns(order, shared)];
}

function versions(episodes, shared) {
  const sides = [...Map.groupBy(episodes, (each) => each.policy_version)];
  return [sides.length < 2 && empty("Only one version has run this task so far."),
    h("div.sides", sides.map(([version, some], place) => {
      const scores = some.map((each) => each.reward).filter((reward) => reward != null);
      const mean = scores.length > 1 ? `, mean reward ${number(sum(scores) / scores.length)}` : "";
      return h("div", h("h2", sides.length > 1 ? ["Before", "After"][place] : "So far",
        h("small", `version ${version}${mean}`)), columns(some, shared));
    }))];
}

function heldOut({ tasks, evals }) {
  if (!tasks.length)
    return [h("h1", "Compare"), empty("Held-out tasks appear here after two evaluations. Until then, open one of the ",
      h("a", { href: url("/episodes") }, "episodes"), " and choose “Its group”.")];
  const change = ({ before, after }) => (before == null || after == null ? null : after - before);
  const amount = (sign) => tasks.filter((task) => change(task) !== null && Math.sign(change(task)) === sign).length;
  return [
    h("h1", "Held-out tasks",
      h("small", `step ${evals[0].step} against step ${evals[1].step}, with those that got worse first`)),
    h("dl.tiles", [["Better", 1], ["Worse", -1], ["The same", 0]]
      .map(([name, sign]) => tile(name, amount(sign), `of ${count(tasks.length, "task")}`))),
    h("section.card.list", table([
      ["Task", (task) => h("a.stop.clip", { href: url("/compare", { task: task.task_id }) },
        task.prompt || task.task_id), "wide"],
      ["Id", (task) => h("span.clip.short.muted", task.task_id), "extra"],
      ["Before", (task) => number(task.before), "figure"],
      ["After", (task) => number(task.after), "figure"],
      ["Change", (task) => chip(signed(change(task)), tone(change(task))), "figure"],
    ], tasks)),
  ];
}

export function view(data) {
  if (data.tasks) return heldOut(data);
  const { episodes } = data;
  const [shared, byGroup, [{ task_id: task, phase }]] = [opening(episodes), params.has("episode"), episodes];
  return [
    h("div.row.title", h("h1", `Task ${task}`,
      h("small", byGroup ? `${count(episodes.length, "episode")} of one group` : "before and after training")),
      h("span.gap"), byGroup && h("a.button", { href: url("/compare", { task, phase }) }, "Before and after"),
      h("a.button", { href: url("/episodes", { task, phase }) }, "All its episodes")),
    shared.length > 0 && card("Every episode begins with", prompt(shared)),
    (byGroup ? group : versions)(episodes, shared),
  ];
}
