// Episodes side by side: a group with its branches, or one task before and after training.

import { call, prompt } from "./conversation.js";
import {
  api, beforeAndAfter, card, count, empty, episodeUrl, h, number, params, short, signed, statusChip, taskOf, tone, url,
} from "./dom.js";
import * as tasks from "./tasks.js";

export const load = () => api("/api/compare", Object.fromEntries(params));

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
      [["answer", episode.answer], ["expected", episode.expected], ["error", episode.cause]].map(([role, text]) =>
        text && h("div.message", h("span.role", role), h("div.text.mono", text))));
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

function sides(both, shared) {
  return [both.length < 2 && empty("No earlier version has run this task under the same conditions."),
    h("div.sides", both.map(({ episodes, reward, size }, place) => h("div",
      h("h2", both.length > 1 ? ["Before", "After"][place] : "So far", h("small",
        `version ${episodes[0].policy_version}`, size > 1 && `, mean reward ${number(reward)} over ${size} episodes`,
        size > episodes.length && `, of which the last ${episodes.length} are shown`)),
      columns(episodes, shared))))];
}

export function view(data) {
  if (data.tasks) return tasks.view(data);
  const episodes = data.episodes ?? data.sides.flatMap((side) => side.episodes);
  const [shared, last] = [opening(episodes), episodes.at(-1)];
  const part = episodes.length < data.size ? `${episodes.length} of the ` : "";
  return [
    h("div.row.title", h("h1", `Task ${short(last.task_id)}`,
      h("small", data.sides ? "before and after" : `${part}${count(data.size, "episode")} of one group`)),
      h("span.gap"), !data.sides && h("a.button", { href: beforeAndAfter(last) }, "Before and after"),
      h("a.button", { href: url("/episodes", taskOf(last)) }, "Its episodes")),
    shared.length > 0 && card("Every episode begins with", prompt(shared)),
    data.sides ? sides(data.sides, shared) : group(episodes, shared),
  ];
}
